package config

import (
	"maps"
	"slices"
	"strings"
	"time"
)

// Threshold is all that the configuration says of one hard or soft threshold.
type Threshold struct {
	Signal            Signal
	Level, MinReclaim Level
	// GracePeriod is zero for a hard threshold.
	GracePeriod time.Duration
}

func (c *Config) parseEviction(r *report) {
	c.hardLevels = parseLevels("evictionHard", c.EvictionHard, r)
	soft := parseLevels("evictionSoft", c.EvictionSoft, r)
	reclaims := parseLevels("evictionMinimumReclaim", c.EvictionMinimumReclaim, r)
	add := func(path string, signal Signal, level Level, grace time.Duration) {
		if strings.HasPrefix(string(signal), "containerfs.") {
			r.warnf("%s is ignored: the thresholds of nodefs or imagefs apply", r.describe(path+"."+string(signal)))
			return
		}
		c.EvictionThresholds = append(c.EvictionThresholds, Threshold{signal, level, reclaims[signal], grace})
	}

	for _, signal := range slices.Sorted(maps.Keys(c.hardLevels)) {
		add("evictionHard", signal, c.hardLevels[signal], 0)
	}
	if level, ok := c.hardLevels["memory.available"]; ok && slices.Contains(c.EnforceNodeAllocatable, "pods") {
		c.EvictionThresholds = append(c.EvictionThresholds, Threshold{"allocatableMemory.available", level, reclaims["memory.available"], 0})
	}

	graces := map[Signal]time.Duration{}
	for _, key := range slices.Sorted(maps.Keys(c.EvictionSoftGracePeriod)) {
		path, text := "evictionSoftGracePeriod."+key, c.EvictionSoftGracePeriod[key]
		oneOf(r, path, Signal(key), signals...)
		grace, err := time.ParseDuration(text)
		if err != nil || grace < 0 {
			r.errorf(path, `must be a duration such as "1m30s", not %q`, text)
		}
		graces[Signal(key)] = grace
	}
	for _, signal := range slices.Sorted(maps.Keys(soft)) {
		grace, ok := graces[signal]
		if !ok {
			r.errorf("evictionSoft."+string(signal), "needs a grace period in evictionSoftGracePeriod")
		}
		add("evictionSoft", signal, soft[signal], grace)
	}
}
