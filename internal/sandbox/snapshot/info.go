// Package snapshot stores running sandboxes for forks to resume. docs/snapshots.md describes the format.
//
// A snapshot is a directory that never changes once it has its name. Whoever uses one holds a shared
// lock on it, so removing it only takes the name away, and the files go with their last user.
package snapshot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"time"
)

// Version is that of the newest snapshots which this release writes and reads. Version 1 lacks [Machine.PCI].
const Version = 2

// Info is all that a snapshot has besides files.
type Info struct {
	// ID tells it from any other that has had its name.
	ID      string    `json:"id"`
	Created time.Time `json:"created"`
	Release string    `json:"release"`
	Origin  Origin    `json:"origin"`
	Machine Machine   `json:"machine"`
	Sealed  bool      `json:"sealed"`
	// CA is the sandbox's authority, if it had one. That holds no key.
	CA []byte `json:"ca,omitempty"`
	// ResetToken makes the guest's agent drop the session that it was saved with.
	ResetToken []byte `json:"knock"`
	// LastProcess is the highest number that the agent has been given for one.
	LastProcess uint32      `json:"last_process"`
	Containers  []Container `json:"containers"`
	// Size is what the files take on disk, were no blocks shared.
	Size int64 `json:"size"`
	// Sums has the checksum of each part, by its path.
	Sums map[string]string `json:"sums"`
}

// Origin is the sandbox that was saved.
type Origin struct {
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
	// Namespace is containerd's, and PodNamespace that of Kubernetes.
	Namespace    string `json:"namespace"`
	Pod          bool   `json:"pod,omitempty"`
	PodNamespace string `json:"pod_namespace,omitempty"`
}

// Machine is the VM that was saved.
type Machine struct {
	Accelerator string `json:"accelerator"`
	// Processor is the model of the host's.
	Processor string `json:"processor"`
	// Instructions are the extensions of that which a guest under KVM was offered.
	Instructions []string `json:"instructions,omitempty"`
	CPUs         int      `json:"cpus"`
	Memory       int64    `json:"memory"`
	Disk         int64    `json:"disk"`
	// Cache says that the disk is one that outlasts its VM.
	Cache bool `json:"cache,omitempty"`
	// PCI says that the devices are on PCI, and not virtio-mmio devices.
	PCI bool `json:"pci,omitempty"`
}

// Container is one of the sandbox's.
type Container struct {
	// Number is the agent's for it, and Name its pod's.
	Number uint32 `json:"number"`
	Name   string `json:"name,omitempty"`
	// ImageID is the engine's digest of the image's layers.
	Image   string `json:"image"`
	ImageID string `json:"image_id"`
	// Args and Cwd are what a fork runs if it is started a second time.
	Args       []string `json:"args"`
	Cwd        string   `json:"cwd"`
	Terminal   bool     `json:"terminal,omitempty"`
	Privileged bool     `json:"privileged,omitempty"`
	// Scratch lists the destinations that are on the VM's disk, and Cache those of them that a restart keeps.
	Scratch []string `json:"scratch,omitempty"`
	Cache   []string `json:"cache,omitempty"`
	Root    Mount    `json:"root"`
	Mounts  []Mount  `json:"mounts"`
}

// MountKind says what a fork has at a mount's destination.
type MountKind string

// The kinds.
const (
	// Saved is a mount whose content is in the snapshot.
	Saved MountKind = "saved"
	// Provided is one that an engine provides for each container, such as /etc/hostname. A fork has its own.
	Provided MountKind = "provided"
	// Socket is a relayed socket. A fork needs its own grant.
	Socket MountKind = "socket"
	// InGuest is one that lives in the VM: a tmpfs, a scratch directory, a copy of /etc/hosts.
	InGuest MountKind = "guest"
)

// Mount is what a container had at a path.
type Mount struct {
	Destination string    `json:"destination"`
	Kind        MountKind `json:"kind"`
	// Share is its name in the VM's share.
	Share    string `json:"share,omitempty"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// File is the source's name, if it is not a directory. If it was Guarded, the share had a directory around it.
	File    string `json:"file,omitempty"`
	Guarded bool   `json:"guarded,omitempty"`
}

// envelope is the content of infoFile.
type envelope struct {
	Version int             `json:"v"`
	Sum     string          `json:"crc32c"`
	Info    json.RawMessage `json:"snapshot"`
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func sumOf(data []byte) string { return fmt.Sprintf("%08x", crc32.Checksum(data, castagnoli)) }

func (i Info) encode() ([]byte, error) {
	text, err := json.Marshal(i)
	if err != nil {
		return nil, err
	}
	version := Version
	if !i.Machine.PCI {
		version = 1 // An earlier release can resume it.
	}
	return json.MarshalIndent(envelope{version, sumOf(text), text}, "", "  ")
}

func decode(data []byte) (info Info, err error) {
	var e envelope
	var compact bytes.Buffer
	if err := json.Unmarshal(data, &e); err != nil {
		return info, damage{fmt.Errorf("%s: %w", infoFile, err)}
	}
	if e.Version < 1 || e.Version > Version {
		return info, fmt.Errorf("it has version %d, and this release reads only 1 to %d; upgrade agentbox", e.Version, Version)
	}
	if json.Compact(&compact, e.Info) != nil || sumOf(compact.Bytes()) != e.Sum {
		return info, damage{errors.New(infoFile + " does not match its checksum")}
	}
	return info, json.Unmarshal(e.Info, &info)
}

// damage is a fault in a snapshot's files.
type damage struct{ error }

func (d damage) Error() string {
	return fmt.Sprintf("it is damaged: %v; remove it with `agentbox snapshot rm`, and save it again", d.error)
}
