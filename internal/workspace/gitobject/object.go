// Package gitobject reads and verifies git's objects without running git. What it reads may be hostile, so
// it bounds the memory and time that an object can cost, and refuses whatever git might read differently.
//
// go-git is not used because it holds in memory an object of whatever size a pack declares, and its
// stable version chooses between SHA-1 and SHA-256 by a build tag.
//
// SHA-1 is computed without the collision detection that git adds to it.
package gitobject

import (
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"path"
	"strconv"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitconfig"
)

// MaxSize bounds an object that is read into memory.
const MaxSize = 64 << 20

// ID is an object's hash, as raw bytes.
type ID string

// ParseID reads a whole hash of either format, in either letter case.
func ParseID(text string) (ID, bool) {
	if len(text) != 2*int(SHA1) && len(text) != 2*int(SHA256) {
		return "", false
	}
	raw, err := hex.DecodeString(text)
	if err != nil {
		return "", false
	}
	return ID(raw), true
}

// String returns the hash in hexadecimal.
func (id ID) String() string { return hex.EncodeToString([]byte(id)) }

// Format is a repository's hash function. Its value is the size of a hash.
type Format int

// The formats that git has.
const (
	SHA1   Format = sha1.Size
	SHA256 Format = sha256.Size
)

// FormatOf returns the format that a repository's configuration names, or else SHA1.
func FormatOf(files beneath.View, commonDir string) Format {
	config, _ := files.ReadFile(path.Join(commonDir, "config"), gitconfig.MaxSize)
	values := gitconfig.Parse(config).All()[gitconfig.Key{Section: "extensions", Name: "objectformat"}]
	if len(values) > 0 && values[len(values)-1] == "sha256" {
		return SHA256
	}
	return SHA1
}

func (f Format) newHash() hash.Hash {
	if f == SHA256 {
		return sha256.New()
	}
	return sha1.New()
}

// Checksum returns the hash of data, as it ends an index file.
func (f Format) Checksum(data []byte) ID {
	h := f.newHash()
	h.Write(data)
	return ID(h.Sum(nil))
}

// Hash returns the ID of an object.
func (f Format) Hash(t Type, content []byte) ID {
	h := f.startHash(t, int64(len(content)))
	h.Write(content)
	return ID(h.Sum(nil))
}

// BlobHash returns a hash whose sum, once it has had size bytes, is the ID of the blob that they make.
func (f Format) BlobHash(size int64) hash.Hash { return f.startHash(Blob, size) }

// startHash returns a hash that has had an object's header.
func (f Format) startHash(t Type, size int64) hash.Hash {
	h := f.newHash()
	h.Write([]byte(t.String() + " " + strconv.FormatInt(size, 10) + "\x00"))
	return h
}

// Type is the type of an object, numbered as in a pack.
type Type int

// The types of object.
const (
	Commit Type = 1 + iota
	Tree
	Blob
	Tag
)

var typeNames = [...]string{Commit: "commit", Tree: "tree", Blob: "blob", Tag: "tag"}

func (t Type) String() string {
	if t < Commit || t > Tag {
		return "type " + strconv.Itoa(int(t))
	}
	return typeNames[t]
}

func parseType(name string) (Type, bool) {
	for t := Commit; t <= Tag; t++ {
		if typeNames[t] == name {
			return t, true
		}
	}
	return 0, false
}
