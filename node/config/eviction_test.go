package config

import (
	"strings"
	"testing"
	"time"

	"github.com/nodekit/nodekit/node/eviction"
)

func TestEvictionThresholds(t *testing.T) {
	const text = header + `
evictionHard: {memory.available: 1Ki, nodefs.available: 0%, containerfs.available: 1Gi}
evictionSoft: {memory.available: 50%}
evictionSoftGracePeriod: {memory.available: 1m30s}
evictionMinimumReclaim: {memory.available: "7"}
`
	cfg, warnings, err := load(t, files{"main": text})
	if err != nil {
		t.Fatal(err)
	}
	equal(t, "thresholds", cfg.EvictionThresholds, []eviction.Threshold{
		{Signal: "memory.available", Level: eviction.Level{Amount: 1024}, MinReclaim: eviction.Level{Amount: 7}},
		{Signal: "allocatableMemory.available", Level: eviction.Level{Amount: 1024}, MinReclaim: eviction.Level{Amount: 7}},
		{Signal: "memory.available", Level: eviction.Level{Fraction: 0.5}, MinReclaim: eviction.Level{Amount: 7}, GracePeriod: 90 * time.Second},
	})
	equal(t, "warnings", warnings, []string{"evictionHard.containerfs.available (main) is ignored: the thresholds of nodefs or imagefs apply"})
	equal(t, "thresholds without allocatable", len(mustLoad(t, files{"main": text + "enforceNodeAllocatable: [none]"}).EvictionThresholds), 2)

	for text, want := range map[string]string{
		"evictionSoft: {pid.available: 5%}":               "main: evictionSoft.pid.available: needs a grace period",
		"evictionSoftGracePeriod: {pid.available: '90'}":  "main: evictionSoftGracePeriod.pid.available: must be a duration",
		"evictionSoftGracePeriod: {pid.available: -1s}":   "main: evictionSoftGracePeriod.pid.available: must be a duration",
		"evictionSoftGracePeriod: {pid.free: 1s}":         "main: evictionSoftGracePeriod.pid.free: ",
		"evictionMinimumReclaim: {nodefs.available: 1GB}": "main: evictionMinimumReclaim.nodefs.available: ",
	} {
		if _, _, err := load(t, files{"main": header + text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
