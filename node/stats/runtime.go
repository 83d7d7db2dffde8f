package stats

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runtimeTimeout is well within the 10 s after which scrapers give up on all figures.
const runtimeTimeout = 5 * time.Second

// askRuntime fills in the containers for which no cgroup accounts.
func (p *Provider) askRuntime(ctx context.Context, pods []*podSample) error {
	missing := map[string]*containerSample{}
	filter := &runtimeapi.ContainerStatsFilter{}
	for _, pod := range pods {
		for i := range pod.containers {
			if c := &pod.containers[i]; c.cgroup == "" {
				missing[c.id], filter.Id = c, c.id
			}
		}
	}
	if len(missing) == 0 {
		return nil
	}
	if len(missing) > 1 {
		filter = nil
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	for stats, err := range p.runtime.ContainerStats(ctx, filter) {
		if err != nil {
			return fmt.Errorf("asking the runtime for containers' usage: %w", err)
		}
		if c := missing[stats.GetAttributes().GetId()]; c != nil {
			c.usage = runtimeUsage(stats)
		}
	}
	return nil
}

func runtimeUsage(stats *runtimeapi.ContainerStats) (u usage) {
	if cpu := stats.GetCpu(); cpu.GetUsageCoreNanoSeconds() != nil {
		u.cpu = cpuUsage{time: time.Unix(0, cpu.GetTimestamp()), total: reported(cpu.GetUsageCoreNanoSeconds())}
	}
	if memory := stats.GetMemory(); memory.GetWorkingSetBytes() != nil {
		u.memory = memoryUsage{
			time:        time.Unix(0, memory.GetTimestamp()),
			workingSet:  reported(memory.GetWorkingSetBytes()),
			used:        reported(memory.GetUsageBytes()),
			rss:         reported(memory.GetRssBytes()),
			faults:      reported(memory.GetPageFaults()),
			majorFaults: reported(memory.GetMajorPageFaults()),
			swap:        reported(stats.GetSwap().GetSwapUsageBytes()),
		}
		if memory.GetAvailableBytes().GetValue() > 0 { // containerd says 0 where there is no limit
			u.memory.available = reported(memory.GetAvailableBytes())
		}
	}
	return u
}

func runtimeTime(nanoseconds int64) metav1.Time { return metav1.NewTime(time.Unix(0, nanoseconds)) }

func reported(v *runtimeapi.UInt64Value) figure { return figure{v.GetValue(), v != nil} }
