package main

import (
	"slices"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/allocation"
)

// addAllocation admits and resizes pods. Its hook goes before all others.
func (a *agent) addAllocation() {
	options := allocation.Options{
		Cgroups: a.cgroups, PinGuaranteed: a.cfg.CPUManagerPolicy != "none", RootDir: a.cfg.RootDir, Recorder: a.recorder,
	}
	if a.cfg.Enabled("InPlacePodVerticalScaling") {
		options.Containers = a.runtime
	}
	manager := must(allocation.New(a.node.Node, a.control, options))
	a.hooks, a.parts = slices.Insert(a.hooks, 0, nodekit.Hook(manager)), append(a.parts, manager)
}
