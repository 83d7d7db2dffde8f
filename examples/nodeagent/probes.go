package main

import "github.com/nodekit/nodekit/prober"

// addProber judges containers by their probes.
func (a *agent) addProber() {
	a.probes = must(prober.New(prober.Options{Execer: a.runtime, Recorder: a.recorder, OnChange: a.control.Wake}))
}
