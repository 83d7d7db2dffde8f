package sim

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// checkOrder returns an error for a call that CSI forbids at present. The caller holds mu.
func (d *driver) checkOrder(k *disk, request volumeRequest) error {
	if k.caller != nil && k.caller.Err() == nil {
		return errors.New("the agent still waits for another call")
	}
	switch r := request.(type) {
	case *csiapi.NodeStageVolumeRequest:
		if !d.stages || isInline(r.VolumeId) {
			return errors.New("the volume needs no staging")
		}
		return d.checkLocked(r.VolumeId)
	case *csiapi.NodePublishVolumeRequest:
		return d.checkPublish(k, r)
	case *csiapi.NodeExpandVolumeRequest:
		if !k.targets[r.VolumePath] {
			return errors.New("it is not published")
		}
	case *csiapi.NodeUnpublishVolumeRequest:
		if pod := podAt(r.TargetPath); len(d.w.runningContainers()[pod]) > 0 {
			return fmt.Errorf("%s still runs", pod)
		}
	case *csiapi.NodeUnstageVolumeRequest:
		if len(k.targets) > 0 {
			return fmt.Errorf("it is, or may be, published: %v", k.targets)
		}
	}
	return nil
}

func (d *driver) checkPublish(k *disk, r *csiapi.NodePublishVolumeRequest) error {
	if isInline(r.VolumeId) {
		return nil
	}
	if d.stages && !k.mayPublish {
		return errors.New("no stage has succeeded since the last attempt to unstage")
	}
	for target := range k.targets {
		if r.VolumeId == handleOf(exclusiveClaim) && target != r.TargetPath {
			return fmt.Errorf("%s has it, or may have", podAt(target))
		}
	}
	return d.checkLocked(r.VolumeId)
}

// checkLocked returns an error unless a disk is safe from being detached. The caller holds mu.
func (d *driver) checkLocked(handle string) error {
	k := d.disk(handle)
	switch {
	case !d.attaches, isInline(handle), k.excused:
		return nil
	case k.device == "":
		return errors.New("it is not attached")
	case !isInUse(d.w.node(), handle):
		return errors.New("it is not in volumesInUse")
	default:
		return nil
	}
}

// end frees the disk, and notes what the agent can tell from the call's answer.
func (d *driver) end(request volumeRequest, answer error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	k, code := d.disk(request.GetVolumeId()), status.Code(answer)
	k.caller = nil
	switch r := request.(type) {
	case *csiapi.NodeStageVolumeRequest:
		if code == codes.OK {
			k.mayPublish = true
		}
	case *csiapi.NodePublishVolumeRequest:
		if slices.Contains(uncertainCodes, code) && !k.targets[r.TargetPath] {
			k.targets[r.TargetPath] = false
		}
	case *csiapi.NodeUnpublishVolumeRequest:
		// An agent may believe this answer if it finds nothing at the target.
		if code == codes.NotFound && !k.targets[r.TargetPath] {
			delete(k.targets, r.TargetPath)
		}
	}
}

// podAt returns the pod in whose directory a target is.
func podAt(target string) string {
	_, rest, _ := strings.Cut(target, "/pods/")
	pod, _, _ := strings.Cut(rest, "/")
	return pod
}
