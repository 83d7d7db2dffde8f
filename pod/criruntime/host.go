package criruntime

import (
	"bytes"
	"os"
	"path/filepath"

	"github.com/opencontainers/selinux/go-selinux"
)

// hostFacts are what the security context depends on.
type hostFacts struct {
	appArmor, seLinux bool
	maskedPaths       []string
}

func readHostFacts() hostFacts {
	// On a host without the feature, these files are simply absent.
	enabled, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	_, noInterface := os.Stat("/sys/kernel/security/apparmor")
	throttleCounters, _ := filepath.Glob("/sys/devices/system/cpu/cpu[0-9]*/thermal_throttle")
	return hostFacts{
		appArmor: noInterface == nil && bytes.HasPrefix(enabled, []byte("Y")),
		seLinux:  selinux.GetEnabled(),
		maskedPaths: append([]string{
			"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
			"/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats",
			"/sys/devices/virtual/powercap", "/sys/firmware",
		}, throttleCounters...),
	}
}
