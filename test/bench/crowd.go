package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// measureCrowd starts many pods at once, measures their steady state, and restarts the agent under them.
func measureCrowd(t *run, agent contender) results {
	node := newCrowdNode(t)
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)
	time.Sleep(2 * time.Second)
	if agent.profileDir != "" {
		go c.saveProfile(agent.profileDir, "crowd", "profile?seconds=12")
	}

	pid, runtime := node.AgentPID(), node.Runtime.PID()
	agentBefore, runtimeBefore, machineBefore := cpuTime(t, pid), cpuTime(t, runtime), busyTime(t)
	took := c.startCrowd()
	r := results{
		crowdToReady: percentile(100, took), crowdMedian: percentile(50, took),
		crowdCPU:        milliseconds(cpuTime(t, pid) - agentBefore),
		crowdRuntimeCPU: milliseconds(cpuTime(t, runtime) - runtimeBefore),
		crowdMachineCPU: milliseconds(busyTime(t) - machineBefore),
	}
	if *steadyTime == 0 {
		return r
	}

	time.Sleep(*steadyTime / 4) // for the queued events, and the first probes
	used := millicores(t, *steadyTime, pid, runtime)
	r[steadyCPU], r[steadyRuntimeCPU], r[steadyRSS] = used[0], used[1], residentMebibytes(t, pid)
	if agent.profileDir != "" {
		c.saveProfile(agent.profileDir, "steady", fmt.Sprint("profile?seconds=", int(steadyTime.Seconds())/3))
		c.saveProfile(agent.profileDir, "heap", "heap?gc=1")
		t.must(os.WriteFile(filepath.Join(agent.profileDir, "agent.log"), []byte(node.AgentLog(t)), 0o644))
	}

	node.KillAgent(t)
	r[restartToReady] = milliseconds(timed(func() {
		c.create(idlePod(0))
		agent.start(node, t)
		c.await(idlePod(0).Name, ready)
	}))
	return r
}

// startCrowd returns when all its pods are Ready, with how long after the first creation each was.
func (c client) startCrowd() []time.Duration {
	began := time.Now()
	go func() {
		for i := range *crowdSize {
			c.create(probedPod(i))
		}
	}()
	took := map[string]time.Duration{}
	for len(took) < *crowdSize {
		if name := c.await("probed-", ready).Name; took[name] == 0 {
			took[name] = time.Since(began)
		}
	}
	return slices.Collect(maps.Values(took))
}
