package metrics

import (
	"math"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/procfs"
	"k8s.io/apimachinery/pkg/util/version"
)

// BuildInfo returns kubernetes_build_info, for a node that claims to be of that version. The
// commit is the program's own, and empty if Go did not record one. So is the date, which is the commit's.
func BuildInfo(kubeletVersion string) prometheus.Collector {
	labels := prometheus.Labels{
		"git_version": kubeletVersion,
		"go_version":  runtime.Version(),
		"compiler":    runtime.Compiler,
		"platform":    runtime.GOOS + "/" + runtime.GOARCH,
		"major":       "",
		"minor":       "",
	}
	if v, err := version.ParseGeneric(kubeletVersion); err == nil {
		labels["major"] = strconv.Itoa(int(v.Major()))
		labels["minor"] = strconv.Itoa(int(v.Minor()))
	}
	settings := map[string]string{}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
			settings[setting.Key] = setting.Value
		}
	}
	labels["git_commit"] = settings["vcs.revision"]
	labels["build_date"] = settings["vcs.time"]
	labels["git_tree_state"] = map[string]string{"false": "clean", "true": "dirty"}[settings["vcs.modified"]]
	return constant("kubernetes_build_info", "The version that the node claims, and how its agent was built. Always 1.", 1, labels)
}

// FeatureGates returns kubernetes_feature_enabled, for gates with their stages.
func FeatureGates[Gate ~string](stages map[Gate]string, enabled func(Gate) bool) prometheus.Collector {
	var gates collectors
	for gate, stage := range stages {
		var value float64
		if enabled(gate) {
			value = 1
		}
		labels := prometheus.Labels{"name": string(gate), "stage": stage}
		gates = append(gates, constant("kubernetes_feature_enabled", "1 if what the gate stands for is in effect, and else 0.", value, labels))
	}
	return gates
}

// CgroupVersion returns kubelet_cgroup_version.
func CgroupVersion(isV2 bool) prometheus.Collector {
	value := 1.0
	if isV2 {
		value = 2
	}
	return constant("kubelet_cgroup_version", "The host's version of cgroups.", value, nil)
}

func constant(name, help string, value float64, labels prometheus.Labels) prometheus.Collector {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels})
	gauge.Set(value)
	return gauge
}

// ClientCertificate returns the series on a client certificate that is rotated. The
// Certificate method in node/apiclient fits.
func ClientCertificate(read func() (expires time.Time, failures uint64)) prometheus.Collector {
	ttl := gaugeFamily("kubelet_certificate_manager_client_ttl_seconds", "Seconds until the client certificate expires, or +Inf if there is none.")
	failed := counterFamily("kubelet_certificate_manager_client_expiration_renew_errors", "Requests for a client certificate that have failed.")
	return newReader(func(s *scrape) {
		expires, failures := read()
		left := math.Inf(1)
		if !expires.IsZero() {
			left = math.Trunc(time.Until(expires).Seconds())
		}
		s.add(ttl, left)
		s.add(failed, float64(failures))
	}, ttl, failed)
}

// Startup returns kubelet_node_startup_*, for an agent that starts now. Each series appears
// when its phase is over, and only if this agent registers the Node. The Startup method in
// node/heartbeat fits.
func Startup(read func() (attempted, registered, ready time.Time)) prometheus.Collector {
	phase := func(name, help string) family {
		return gaugeFamily("kubelet_node_startup_"+name+"duration_seconds", help)
	}
	preAgent := phase("pre_kubelet_", "From the machine's boot to the agent's start.")
	preRegistration := phase("pre_registration_", "From the agent's start to its first attempt to register the Node.")
	registration := phase("registration_", "From that attempt to the Node's registration.")
	postRegistration := phase("post_registration_", "From the Node's registration to its being Ready.")
	total := phase("", "From the machine's boot to the Node's being Ready.")

	started, booted := time.Now(), sync.OnceValue(bootTime)
	return newReader(func(s *scrape) {
		attempted, registered, ready := read()
		if registered.IsZero() {
			return
		}
		add := func(f family, from, to time.Time) {
			// A clock that was set back makes the boot seem to lie ahead.
			if !from.IsZero() && !to.IsZero() && !to.Before(from) {
				s.add(f, to.Sub(from).Seconds())
			}
		}
		add(preAgent, booted(), started)
		add(preRegistration, started, attempted)
		add(registration, attempted, registered)
		add(postRegistration, registered, ready)
		add(total, booted(), ready)
	}, preAgent, preRegistration, registration, postRegistration, total)
}

// bootTime is zero if the host doesn't tell.
func bootTime() time.Time {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return time.Time{}
	}
	stat, err := proc.Stat()
	if err != nil {
		return time.Time{}
	}
	return time.Unix(int64(stat.BootTime), 0)
}
