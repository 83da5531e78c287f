// Package paths says where agentbox keeps its own files on a host.
package paths

const (
	// State has what outlasts a reboot: held writes, snapshots, seals, templates and the host's key.
	State = "/var/lib/agentbox"
	// Volumes has the API's volumes. Unlike State, it can be mounted in sandboxes.
	Volumes = "/var/lib/agentbox-volumes"
	// Run has control sockets, the pool and the result of the KVM probe.
	Run = "/run/agentbox"
	// Log has the audit logs.
	Log = "/var/log/agentbox"
)
