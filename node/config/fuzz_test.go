package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Whatever a file holds, Load must not panic, and an error must name the file.
func FuzzFile(f *testing.F) {
	for _, seed := range []string{
		"maxPods: 3", "logging: null", "authentication: {webhook: null}", "registerWithTaints: [null, 3, {key: 1}]",
		"evictionHard: {'': null, 'a]': 5%}", "reservedMemory: [{limits: {memory: x}}]", "cpuCFSQuotaPeriod: {}", "? [a]\n: b", "'': 1",
		"a: &a [*a]", "tracing: {endpoint: 1}", "maxPods: .inf",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		dir := t.TempDir()
		path := filepath.Join(dir, "a.conf")
		if err := os.WriteFile(path, []byte(header+content), 0o600); err != nil {
			t.Fatal(err)
		}
		cfg, _, err := loadArgs("--config="+path, "--config-dir="+dir, "--hostname-override=node")
		if (cfg == nil) == (err == nil) {
			t.Fatalf("got %v and %v", cfg, err)
		}
		if err != nil && !strings.Contains(err.Error(), path) {
			t.Errorf("the error doesn't name the file: %v", err)
		}
	})
}

// A flag's value is taken, or the error names the flag.
func FuzzFlag(f *testing.F) {
	names := []string{"eviction-hard", "feature-gates", "kube-reserved", "node-ip", "node-labels", "pod-cidr", "register-with-taints", "reserved-cpus", "v"}
	for i := range names {
		for _, seed := range []string{"", ",", "=", "<", ":", "a=b:c", "memory.available<5%", "cpu=1e999999999", "0-99999999999999999999", "::%eth0", "a\nb=c"} {
			f.Add(uint8(i), seed)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, value string) {
		flag := "--" + names[int(which)%len(names)]
		cfg, _, err := loadArgs("--hostname-override=node", flag+"="+value)
		if (cfg == nil) == (err == nil) || err != nil && !strings.Contains(err.Error(), flag) {
			t.Errorf("got %v and %v", cfg, err)
		}
	})
}

// A threshold that is accepted is never negative, and no share exceeds the whole.
func FuzzThreshold(f *testing.F) {
	for _, seed := range []string{"", "%", "5%", "100.0%", "-0%", "-1%", "NaN%", "Inf%", "0x1p6%", "1e3%", "1Ei", "9Ei", "-1", "1n", "1e18", "1e99", "1E-999999999"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		const capacity = 1 << 60
		if threshold, err := parseLevel(text); err == nil && (threshold.Of(capacity) < 0 || threshold.Of(capacity) > capacity) {
			t.Errorf("%q gives %+v", text, threshold)
		}
	})
}
