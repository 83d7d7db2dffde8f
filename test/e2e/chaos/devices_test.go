//go:build e2e

package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

// deviceCount is enough for all the pods that can be on the node at once.
const deviceCount = 12

// devices is a device plugin that can hang.
type devices struct {
	*zeroplugin.Plugin
	hung atomic.Bool
}

func (w *world) startDevicePlugin() {
	options := zeroplugin.Options{PreStart: true}
	for i := range deviceCount {
		options.IDs = append(options.IDs, fmt.Sprint("zero-", i))
	}
	w.devices.Plugin = zeroplugin.Start(w, options)
	w.devices.Intercept(func(ctx context.Context, _ string, _ []string) error {
		for w.devices.hung.Load() && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		return nil
	})
}

// useDevice gives a pod a device. Each run notes which it has, and signs that as its owner.
func useDevice(pod *v1.Pod) {
	main := &pod.Spec.Containers[0]
	*main = zeroplugin.Ask(*main, 1)
	main.Command[2] = fmt.Sprintf("test -c /dev/$ZERO_DEVICES && echo -n $ZERO_DEVICES >/journal/%[1]s.device; echo -n %[1]s >/journal/$ZERO_DEVICES.owner; %[2]s",
		pod.Name, main.Command[2])
}

// checkDevices fails the test if a pod that has settled lacks its device, or another has started with it.
func (w *world) checkDevices() {
	for _, pod := range w.live {
		if !strings.HasPrefix(pod.Name, equipped) {
			continue
		}
		testbed.Eventually(w, pod.Name+" to be the owner of its device", func(context.Context) error {
			device, err := os.ReadFile(filepath.Join(w.journal, pod.Name+".device"))
			if owner, _ := os.ReadFile(filepath.Join(w.journal, string(device)+".owner")); err == nil && string(owner) != pod.Name {
				return fmt.Errorf("%s has gone to %q", device, owner)
			}
			return err
		})
	}
}

func leftoverDevices() []string {
	if state, _ := os.ReadFile(zeroplugin.Checkpoint); strings.Contains(string(state), `"main"`) {
		return []string{filepath.Base(zeroplugin.Checkpoint) + " " + string(state)}
	}
	return nil
}
