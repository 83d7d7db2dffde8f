package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

const cdiKind = driverName + "/claim"

func widgets(count uint) []resourcev1.Device {
	devices := make([]resourcev1.Device, count)
	for i := range devices {
		devices[i] = resourcev1.Device{
			Name:       fmt.Sprintf("widget-%d", i),
			Attributes: map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{"index": {IntValue: new(int64(i))}},
		}
	}
	return devices
}

// driver prepares a claim by writing a CDI specification for it. That file is all
// its state, so each call is safe to repeat, also after a crash.
type driver struct {
	cdiDir string
	failed chan<- error
}

func (d driver) PrepareResourceClaims(_ context.Context, claims []*resourcev1.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		var result kubeletplugin.PrepareResult
		spec := cdi.Spec{Version: "0.5.0", Kind: cdiKind}
		for i, allocated := range claim.Status.Allocation.Devices.Results {
			if allocated.Driver != driverName {
				continue
			}
			name := fmt.Sprintf("%s-%d", claim.UID, i)
			spec.Devices = append(spec.Devices, cdi.Device{Name: name, ContainerEdits: cdi.ContainerEdits{
				DeviceNodes: []*cdi.DeviceNode{{Path: "/dev/" + allocated.Device, HostPath: "/dev/zero"}},
			}})
			result.Devices = append(result.Devices, kubeletplugin.Device{
				Requests: []string{allocated.Request}, PoolName: allocated.Pool, DeviceName: allocated.Device,
				CDIDeviceIDs: []string{cdiKind + "=" + name},
			})
		}
		result.Err = d.writeSpec(claim.UID, spec)
		results[claim.UID] = result
	}
	return results, nil
}

func (d driver) UnprepareResourceClaims(_ context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		err := os.Remove(d.specPath(claim.UID))
		if errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
		results[claim.UID] = err
	}
	return results, nil
}

// HandleError ends the program: with no slices to publish, the only errors are those of its gRPC servers.
func (d driver) HandleError(_ context.Context, err error, what string) {
	select {
	case d.failed <- fmt.Errorf("%s: %w", what, err):
	default:
	}
}

func (driver) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return kubeletplugin.ErrHealthNotSupported
}

func (d driver) specPath(claim types.UID) string {
	return filepath.Join(d.cdiDir, fmt.Sprintf("%s-%s.json", driverName, claim))
}

// writeSpec never lets the runtime see half a file. Calls don't overlap, because kubeletplugin serialises them.
func (d driver) writeSpec(claim types.UID, spec cdi.Spec) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(d.cdiDir, 0o755); err != nil {
		return err
	}
	staged := filepath.Join(d.cdiDir, driverName+".staged")
	if err := os.WriteFile(staged, data, 0o644); err != nil {
		return err
	}
	return os.Rename(staged, d.specPath(claim))
}
