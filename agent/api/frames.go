package api

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"
)

const (
	// MaxOperation bounds an Operation, in bytes, and with it a command's arguments and environment.
	MaxOperation = 512 << 10
	// MaxFrame bounds a Frame. It has room for the description of a command.
	MaxFrame = MaxOperation + 16<<10
	// FrameData is how much data a frame should have at most.
	FrameData = 64 << 10
	// MaxEntries bounds the listing of a directory.
	MaxEntries = 100_000
	// MaxFrameEntries bounds the entries in one frame. Each can have two paths of 4 KiB.
	MaxFrameEntries = 16
)

// WriteFrame sends a frame with one write.
func WriteFrame(w io.Writer, f *Frame) error {
	size := proto.Size(f)
	data, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(binary.AppendUvarint(make([]byte, 0, size+binary.MaxVarintLen32), uint64(size)), f)
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}

// ReadFrame reads a frame. A stream that simply ends has been cut short.
func ReadFrame(r *bufio.Reader) (*Frame, error) {
	f := &Frame{}
	err := protodelim.UnmarshalOptions{MaxSize: MaxFrame, UnmarshalOptions: proto.UnmarshalOptions{DiscardUnknown: true}}.UnmarshalFrom(r, f)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return f, err
}

// DataWriter sends what is written to it as frames of data.
type DataWriter struct{ To io.Writer }

func (w DataWriter) Write(b []byte) (n int, err error) {
	for n < len(b) {
		part := b[n:min(n+FrameData, len(b))]
		if err := WriteFrame(w.To, &Frame{Data: part}); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}
