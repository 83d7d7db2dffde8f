package agent

import (
	"context"

	"github.com/nodekit/nodekit/node/oom"
)

// addOOMEvents reports the kernel's kills for lack of memory.
func (b *Builder) addOOMEvents(context.Context) error {
	if b.opts.Unprivileged {
		return nil
	}
	watcher, err := oom.New(b.Config.NodeName, b.Pods, b.Recorder, oom.Options{CgroupOfPod: b.Cgroups.PodPath, RootDir: b.Config.RootDir})
	if err != nil {
		return err
	}
	b.AddComponent(watcher)
	return nil
}
