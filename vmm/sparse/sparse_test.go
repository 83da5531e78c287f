package sparse

import (
	"bytes"
	"context"
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"
)

func newFile(t *testing.T, size int64, content map[int64][]byte) *os.File {
	t.Helper()
	f, err := os.Create(t.TempDir() + "/file")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	err = f.Truncate(size)
	for offset, data := range content {
		_, failure := f.WriteAt(data, offset)
		err = errors.Join(err, failure)
	}
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestCopiesAreEqualAndKeepHoles(t *testing.T) {
	const size = 64<<20 + 5
	from := newFile(t, size, map[int64][]byte{
		1: []byte("start"), 3*step - 2: bytes.Repeat([]byte("x"), step+7), 16 << 20: make([]byte, 8<<20), size - 3: []byte("end"),
	})
	want, _ := os.ReadFile(from.Name())
	for name, c := range map[string]struct {
		copy func(context.Context, *os.File, *os.File, Progress) error
		most int64
	}{"Copy": {Copy, 12 << 20}, "Compact": {Compact, 3 << 20}} {
		to, reported := newFile(t, 0, nil), int64(0)
		err := errors.Join(c.copy(t.Context(), to, from, func(n int64) { reported += n }), to.Sync())
		got, _ := os.ReadFile(to.Name())
		info, _ := to.Stat()
		if used := info.Sys().(*syscall.Stat_t).Blocks * 512; err != nil || !bytes.Equal(got, want) || used > c.most || reported < step || reported > c.most {
			t.Errorf("%s: error %v, equal %v, takes %d bytes, reported %d", name, err, bytes.Equal(got, want), used, reported)
		}
	}
}

func TestDataIsTheSameWhereverTheHolesAre(t *testing.T) {
	full := make([]byte, 5*PageSize+1)
	full[PageSize], full[5*PageSize] = 1, 2
	for _, content := range []map[int64][]byte{{0: full}, {PageSize: {1}, 5 * PageSize: {2}}} {
		var runs []int64
		err := Data(t.Context(), newFile(t, int64(len(full)), content), func(offset int64, run []byte) error {
			runs = append(runs, offset, int64(len(run)))
			return nil
		})
		if want := []int64{PageSize, PageSize, 5 * PageSize, 1}; err != nil || !slices.Equal(runs, want) {
			t.Errorf("got the offsets and lengths %v, %v; want %v", runs, err, want)
		}
	}
}

func TestACancelledCopyStops(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	steps := 0
	err := Compact(ctx, newFile(t, 0, nil), newFile(t, 0, map[int64][]byte{0: bytes.Repeat([]byte{1}, 4*step)}), func(int64) { steps++; cancel() })
	if !errors.Is(err, context.Canceled) || steps != 1 {
		t.Errorf("got %v after %d steps", err, steps)
	}
}
