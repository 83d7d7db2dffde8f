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

// useDevice gives a pod a device, which it locks. A container that starts without one, or
// with another's, leaves a mark that no test expects.
func useDevice(pod *v1.Pod) {
	main := &pod.Spec.Containers[0]
	*main = zeroplugin.Ask(*main, 1)
	main.Command[2] = `exec 9>/journal/lock-$ZERO_DEVICES; test -c /dev/$ZERO_DEVICES && flock -n 9 || echo >>/journal/wrong.device; ` + main.Command[2]
}

func (w *world) leftoverDevices() []string {
	if w.runs("wrong", "device") > 0 {
		w.Fatal("a container has started without a device of its own")
	}
	if state, _ := os.ReadFile(zeroplugin.Checkpoint); strings.Contains(string(state), `"main"`) {
		return []string{filepath.Base(zeroplugin.Checkpoint) + " " + string(state)}
	}
	return nil
}
