package config

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nodekit/nodekit/node/eviction"
)

func (c *Config) parseEviction(r *report) {
	c.hardLevels = parseLevels("evictionHard", c.EvictionHard, r)
	soft := parseLevels("evictionSoft", c.EvictionSoft, r)
	reclaims := parseLevels("evictionMinimumReclaim", c.EvictionMinimumReclaim, r)
	add := func(path string, signal eviction.Signal, level eviction.Level, grace time.Duration) {
		if strings.HasPrefix(string(signal), "containerfs.") {
			r.warnf("%s is ignored: the thresholds of nodefs or imagefs apply", r.describe(path+"."+string(signal)))
			return
		}
		c.EvictionThresholds = append(c.EvictionThresholds, eviction.Threshold{Signal: signal, Level: level, MinReclaim: reclaims[signal], GracePeriod: grace})
	}

	for _, signal := range slices.Sorted(maps.Keys(c.hardLevels)) {
		add("evictionHard", signal, c.hardLevels[signal], 0)
	}
	if level, ok := c.hardLevels["memory.available"]; ok && slices.Contains(c.EnforceNodeAllocatable, "pods") {
		c.EvictionThresholds = append(c.EvictionThresholds, eviction.Threshold{
			Signal: eviction.AllocatableMemoryAvailable, Level: level, MinReclaim: reclaims[eviction.MemoryAvailable],
		})
	}

	graces := map[eviction.Signal]time.Duration{}
	for _, key := range slices.Sorted(maps.Keys(c.EvictionSoftGracePeriod)) {
		path, text := "evictionSoftGracePeriod."+key, c.EvictionSoftGracePeriod[key]
		oneOf(r, path, eviction.Signal(key), signals...)
		grace, err := time.ParseDuration(text)
		if err != nil || grace < 0 {
			r.errorf(path, `must be a duration such as "1m30s", not %q`, text)
		}
		graces[eviction.Signal(key)] = grace
	}
	for _, signal := range slices.Sorted(maps.Keys(soft)) {
		grace, ok := graces[signal]
		if !ok {
			r.errorf("evictionSoft."+string(signal), "needs a grace period in evictionSoftGracePeriod")
		}
		add("evictionSoft", signal, soft[signal], grace)
	}
}
