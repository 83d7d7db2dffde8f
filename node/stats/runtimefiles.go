package stats

import (
	"context"
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// verboseInfo is the part of a container's verbose status that containerd and CRI-O share.
type verboseInfo struct {
	SandboxID   string `json:"sandboxID"`
	RuntimeSpec struct {
		Mounts []struct {
			Destination string   `json:"destination"`
			Source      string   `json:"source"`
			Options     []string `json:"options"`
		} `json:"mounts"`
	} `json:"runtimeSpec"`
}

// runtimeFiles returns the paths that the runtime itself has mounted in a container for
// writing, such as its resolv.conf and the volumes that its image declares. They are
// in neither its writable layer nor the pod's directory. CRI doesn't promise to tell,
// so a runtime that says nothing has none.
func (p *Provider) runtimeFiles(ctx context.Context, id string) []string {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	response, err := p.runtime.RuntimeService().ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	var info verboseInfo
	if err != nil || json.Unmarshal([]byte(response.GetInfo()["info"]), &info) != nil {
		return nil
	}
	var paths []string
	for _, mount := range info.RuntimeSpec.Mounts {
		inMemory := mount.Destination == "/dev/shm"
		if inMemory || !filepath.IsAbs(mount.Source) || slices.Contains(mount.Options, "ro") {
			continue
		}
		// Runtimes keep these in a directory that is named after the container or its sandbox.
		elements := strings.Split(mount.Source[1:], "/")
		if slices.Contains(elements, id) || slices.Contains(elements, info.SandboxID) {
			paths = append(paths, mount.Source)
		}
	}
	return paths
}
