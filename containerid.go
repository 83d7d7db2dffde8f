package nodekit

import "strings"

// ContainerID names one instance of a container. A restart gives a new ID.
// The zero value means no container.
type ContainerID struct {
	Runtime string // such as "containerd"
	ID      string // as the runtime knows it
}

// ParseContainerID reads the "<runtime>://<id>" form of a pod status.
// It reports false if s does not have that form.
func ParseContainerID(s string) (ContainerID, bool) {
	runtime, id, _ := strings.Cut(s, "://")
	if runtime == "" || id == "" {
		return ContainerID{}, false
	}
	return ContainerID{Runtime: runtime, ID: id}, true
}

// String returns the form used in a pod status, or "" for the zero value.
func (c ContainerID) String() string {
	if c == (ContainerID{}) {
		return ""
	}
	return c.Runtime + "://" + c.ID
}

// SandboxID names one instance of a pod's sandbox.
type SandboxID string
