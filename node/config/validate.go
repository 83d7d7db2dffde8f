package config

import (
	"cmp"
	"fmt"
	"math"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kubelet/config/v1beta1"
)

// validate checks the fields that need no parsing. It leaves alone those that
// nothing acts on.
func validate(k *v1beta1.KubeletConfiguration, r *report) {
	for _, f := range fields {
		if f.class != supported {
			continue
		}
		if value := reflect.Indirect(f.in(k)); value.IsValid() {
			if d, ok := value.Interface().(metav1.Duration); ok && d.Duration < 0 {
				r.errorf(f.path, "must not be negative")
			}
		}
	}
	atLeast(r, "eventBurst", k.EventBurst, 0)
	atLeast(r, "eventRecordQPS", *k.EventRecordQPS, 0)
	atLeast(r, "kubeAPIBurst", k.KubeAPIBurst, 0)
	atLeast(r, "kubeAPIQPS", *k.KubeAPIQPS, 0)
	atLeast(r, "maxPods", k.MaxPods, 0)
	atLeast(r, "podsPerCore", k.PodsPerCore, 0)
	atLeast(r, "registryBurst", k.RegistryBurst, 0)
	atLeast(r, "registryPullQPS", *k.RegistryPullQPS, 0)
	atLeast(r, "nodeLeaseDurationSeconds", k.NodeLeaseDurationSeconds, 1)
	atLeast(r, "nodeStatusMaxImages", *k.NodeStatusMaxImages, -1)
	atLeast(r, "containerLogMaxFiles", *k.ContainerLogMaxFiles, 2)
	atLeast(r, "containerLogMonitorInterval", k.ContainerLogMonitorInterval.Duration, 3*time.Second)
	within(r, "oomScoreAdj", *k.OOMScoreAdj, -1000, 1000)
	atLeast(r, "maxOpenFiles", k.MaxOpenFiles, 0)
	if k.SystemCgroups != "" && path.Join("/", k.SystemCgroups) == "/" {
		r.errorf("systemCgroups", "must not be the root")
	}
	// The default is absolute on Windows too, but for a drive.
	if !filepath.IsAbs(k.PodLogsDir) && !path.IsAbs(k.PodLogsDir) {
		r.errorf("podLogsDir", "must be an absolute path, not %q", k.PodLogsDir)
	}

	oneOf(r, "authorization.mode", k.Authorization.Mode, v1beta1.KubeletAuthorizationModeWebhook, v1beta1.KubeletAuthorizationModeAlwaysAllow)
	if k.TLSCertFile != "" && k.TLSPrivateKeyFile == "" {
		r.errorf("tlsCertFile", "needs tlsPrivateKeyFile")
	} else if k.TLSCertFile == "" && k.TLSPrivateKeyFile != "" {
		r.errorf("tlsPrivateKeyFile", "needs tlsCertFile")
	}
	if *k.EnableSystemLogQuery && !*k.EnableSystemLogHandler {
		r.errorf("enableSystemLogQuery", "needs %s to be true", r.describe("enableSystemLogHandler"))
	}
	validateImages(k, r)
	validateCgroups(k, r)
	validateStaticPodURL(k, r)
	validateUserNamespaces(k.UserNamespaces, r)
	validateShutdown(k, r)
	validateLogging(k.Logging, r)
	validateTracing(k.Tracing, r)
}

func validateUserNamespaces(settings *v1beta1.UserNamespaces, r *report) {
	if settings == nil || settings.IDsPerPod == nil {
		return
	}
	const unit = 1 << 16
	if ids := *settings.IDsPerPod; ids <= 0 || ids > math.MaxUint32 || ids%unit != 0 {
		r.errorf("userNamespaces.idsPerPod", "must be a positive multiple of %d below 2^32, not %d", unit, ids)
	}
}

func validateShutdown(k *v1beta1.KubeletConfiguration, r *report) {
	total, critical := k.ShutdownGracePeriod.Duration, k.ShutdownGracePeriodCriticalPods.Duration
	if critical > total {
		r.errorf("shutdownGracePeriodCriticalPods", "%v must not be above %s, which is %v", critical, r.describe("shutdownGracePeriod"), total)
	}
	if len(k.ShutdownGracePeriodByPodPriority) > 0 && total > 0 {
		r.errorf("shutdownGracePeriodByPodPriority", "can't be used with %s", r.describe("shutdownGracePeriod"))
	}
	seen := map[int32]bool{}
	for i, group := range k.ShutdownGracePeriodByPodPriority {
		path := indexed("shutdownGracePeriodByPodPriority", i)
		within(r, path+".shutdownGracePeriodSeconds", group.ShutdownGracePeriodSeconds, 0, int64(365*24*time.Hour/time.Second))
		if seen[group.Priority] {
			r.errorf(path+".priority", "%d is listed twice", group.Priority)
		}
		seen[group.Priority] = true
	}
}

func validateImages(k *v1beta1.KubeletConfiguration, r *report) {
	low, high := *k.ImageGCLowThresholdPercent, *k.ImageGCHighThresholdPercent
	within(r, "imageGCLowThresholdPercent", low, 0, 100)
	within(r, "imageGCHighThresholdPercent", high, 0, 100)
	if low >= high {
		r.errorf("imageGCLowThresholdPercent", "%d must be below %s, which is %d", low, r.describe("imageGCHighThresholdPercent"), high)
	}
	if maxAge, minAge := k.ImageMaximumGCAge.Duration, k.ImageMinimumGCAge.Duration; maxAge > 0 && maxAge <= minAge {
		r.errorf("imageMaximumGCAge", "%v must be above %s, which is %v", maxAge, r.describe("imageMinimumGCAge"), minAge)
	}
}

func validateCgroups(k *v1beta1.KubeletConfiguration, r *report) {
	oneOf(r, "cgroupDriver", k.CgroupDriver, "cgroupfs", "systemd")
	oneOf(r, "memorySwap.swapBehavior", k.MemorySwap.SwapBehavior, "NoSwap", "LimitedSwap")
	if factor := k.MemoryThrottlingFactor; factor != nil && (*factor <= 0 || *factor > 1) {
		r.errorf("memoryThrottlingFactor", "must be above 0 and at most 1, not %v", *factor)
	}
	within(r, "cpuCFSQuotaPeriod", k.CPUCFSQuotaPeriod.Duration, time.Millisecond, time.Second)
	for i, level := range k.EnforceNodeAllocatable {
		path := indexed("enforceNodeAllocatable", i)
		oneOf(r, path, level, "pods", "none",
			"system-reserved", "system-reserved-compressible", "kube-reserved", "kube-reserved-compressible")
		switch {
		case level == "none":
			if len(k.EnforceNodeAllocatable) > 1 {
				r.errorf(path, `"none" must stand alone`)
			}
		case !*k.CgroupsPerQOS:
			r.errorf(path, "%q needs %s to be true; set the list to [] to go without", level, r.describe("cgroupsPerQOS"))
		case strings.HasPrefix(level, "system-reserved") && k.SystemReservedCgroup == "":
			r.errorf(path, "%q needs systemReservedCgroup", level)
		case strings.HasPrefix(level, "kube-reserved") && k.KubeReservedCgroup == "":
			r.errorf(path, "%q needs kubeReservedCgroup", level)
		}
	}
}

func atLeast[T cmp.Ordered](r *report, path string, value, lowest T) {
	if value < lowest {
		r.errorf(path, "must be at least %v, not %v", lowest, value)
	}
}

func within[T cmp.Ordered](r *report, path string, value, lowest, highest T) {
	if value < lowest || value > highest {
		r.errorf(path, "must be from %v to %v, not %v", lowest, highest, value)
	}
}

func oneOf[T ~string](r *report, path string, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		r.errorf(path, "%q is not one of %q", value, allowed)
	}
}

func indexed(path string, i int) string { return fmt.Sprintf("%s[%d]", path, i) }
