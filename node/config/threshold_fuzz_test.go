package config

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/node/eviction"
)

// Thresholds are either refused with an error that names the file and the field, or
// are fit for the eviction manager.
func FuzzEvictionThresholds(f *testing.F) {
	for _, level := range []string{
		"100Mi", "10%", "0%", "100%", "100.0%", "101%", "-0%", "NaN%", "Inf%", "0x1p3%", "%", "", "-1", "1n", "1Ei", "2Ei", "9e18", "1e999999999", "1e-99",
	} {
		f.Add("memory.available", level, "1", "1m")
		f.Add("nodefs.inodesFree", "5%", level, "0s")
	}
	for _, grace := range []string{"", "-1s", "90", "9999999h"} {
		f.Add("pid.available", "1k", "1k", grace)
	}
	for _, signal := range []string{"", "memory", "containerfs.available", "allocatableMemory.available"} {
		f.Add(signal, "1", "1", "1s")
	}
	f.Fuzz(func(t *testing.T, signal, level, reclaim, grace string) {
		text := header
		for field, value := range map[string]string{"Hard": level, "Soft": level, "MinimumReclaim": reclaim, "SoftGracePeriod": grace} {
			encoded, err := json.Marshal(map[string]string{signal: value})
			if err != nil {
				t.Fatal(err)
			}
			text += fmt.Sprintf("eviction%s: %s\n", field, encoded)
		}
		cfg, _, err := load(t, files{"main": text})
		if err != nil {
			if message := err.Error(); !strings.Contains(message, "main") || !strings.Contains(message, "eviction") && !strings.Contains(message, "yaml") {
				t.Errorf("the error lacks the file or the field: %v", err)
			}
			return
		}
		opts := eviction.Options{Thresholds: cfg.EvictionThresholds}
		if _, err := eviction.New("node", struct{ eviction.Pods }{}, struct{ eviction.Stats }{}, struct{ eviction.Ender }{}, opts); err != nil {
			t.Errorf("%+v: %v", cfg.EvictionThresholds, err)
		}
	})
}
