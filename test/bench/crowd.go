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
	r := measureBurst(t, map[measure][]int{crowdCPU: {pid}, crowdRuntimeCPU: {runtime}, crowdClusterCPU: node.Cluster.PIDs()}, c.startCrowd)
	if *steadyTime == 0 {
		return r
	}

	time.Sleep(*steadyTime / 4) // for the queued events, and the first probes
	used := millicores(t, *steadyTime, pid, runtime)
	r[steadyCPU], r[steadyRuntimeCPU] = used[0], used[1]
	r[steadyRSS], r[steadyAnonymous] = memory(t, pid)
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

// measureBurst times a start of many pods, and shares the machine's CPU time out among the
// groups of processes and the rest.
func measureBurst(t *run, groups map[measure][]int, start func() []time.Duration) results {
	used := func() results {
		r := results{crowdOtherCPU: milliseconds(busyTime(t))}
		for m, pids := range groups {
			for _, pid := range pids {
				r[m] += milliseconds(cpuTime(t, pid))
			}
			r[crowdOtherCPU] -= r[m]
		}
		return r
	}
	before := used()
	took := start()
	r := used()
	for m := range r {
		r[m] -= before[m]
	}
	r[crowdToReady], r[crowdMedian] = percentile(100, took), percentile(50, took)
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
