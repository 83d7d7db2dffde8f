package cgroup

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestCPUThatComesBackReachesEveryPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, k := start(t, v1Host, Options{})
		burstable := podOf("b", sized("cpu=1", ""))
		prepare(t, m, podOf("a", sized("cpu=1,memory=1Gi", "cpu=1,memory=1Gi")))
		prepare(t, m, burstable)
		prepare(t, m, podOf("c", sized("", "")))
		const foreign, container = "/kubepods/monitor", "/kubepods/burstable/podb/container"
		check.Must(t, k.create(foreign))
		check.Must(t, k.create(container))
		replug := func() {
			check.Must(t, k.with("/", func(root *fakeCgroup) {
				for _, c := range k.cgroups {
					c.cpus = "0"
				}
				root.cpus = "0-1"
			}))
		}
		expectWide := func(when string) {
			t.Helper()
			check.Must(t, k.with("/", func(*fakeCgroup) {
				for path, c := range k.cgroups {
					if own := path != foreign && path != container; own != (c.cpus == "0-1") {
						t.Errorf("%s, %s has the CPUs %s", when, path, c.cpus)
					}
				}
			}))
		}
		pass := func() {
			time.Sleep(cpusetInterval)
			synctest.Wait()
		}

		replug()
		m = startOn(t, v1Host, k, Options{})
		expectWide("after a start")

		ctx, stop := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- m.Run(ctx) }()
		pass()
		replug()
		pass()
		expectWide("after a pass")

		check.Must(t, k.with(m.PodPath(burstable), func(c *fakeCgroup) { c.cpus = "0" }))
		pass()
		expectWide("after a pod was made during a pass")

		pass()
		check.Must(t, k.with("/", func(*fakeCgroup) { k.cpusetReads = 0 }))
		pass()
		if k.cpusetReads != 1 {
			t.Errorf("an idle pass compares %d cpusets, want 1", k.cpusetReads)
		}

		replug()
		check.Must(t, m.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: burstable}))
		expectWide("before a container is created")
		stop()
		check.Must(t, <-done)
	})
}

func TestCPUSetsAreLeftAloneOnV2(t *testing.T) {
	if _, k := start(t, v2Host, Options{}); k.cpusetReads != 0 {
		t.Errorf("%d cpusets were touched", k.cpusetReads)
	}
}
