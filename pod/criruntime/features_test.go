package criruntime_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFieldsThatTheRuntimeWouldIgnoreAreRefused(t *testing.T) {
	for field, edit := range map[string]func(*v1.PodSpec){
		"spec.hostUsers: ": func(s *v1.PodSpec) { s.HostUsers, s.HostNetwork = new(false), true },
		"spec.containers[0].volumeMounts[0].bindMountOptions: ": func(s *v1.PodSpec) {
			s.Containers[0].VolumeMounts = []v1.VolumeMount{{BindMountOptions: []string{"noexec"}}}
		},
	} {
		for _, has := range []bool{false, true} {
			withRig(t, critest.Options{Features: &runtimeapi.RuntimeFeatures{MountOptions: has, UserNamespacesHostNetwork: has}}, func(r *rig) {
				r.opts.UserNamespaces = true
				r.start()
				err := r.runtime.AdmitPod(r.Context(), nodekit.AdmitArgs{Pod: newPod("web", v1.RestartPolicyAlways, edit)})
				if has {
					r.must(err)
				} else {
					check.Contains(r.T, "the refusal", fmt.Sprint(err), field)
				}
			})
		}
	}
}

func TestMountOptionsReachOnlyARuntimeThatKnowsThem(t *testing.T) {
	options := nodekit.ContainerOptions{Mounts: []nodekit.Mount{{ContainerPath: "/data", HostPath: "/tmp", NoExec: true, NoSUID: true}}}
	withRig(t, critest.Options{}, func(r *rig) {
		check.Contains(r.T, "the error", fmt.Sprint(r.createWith(options)), "/data asks for bindMountOptions")
	})
	withRig(t, critest.Options{Features: &runtimeapi.RuntimeFeatures{MountOptions: true}}, func(r *rig) {
		r.must(r.createWith(options))
		var got []string
		for _, c := range r.cri.Containers() {
			got = append(got, c.Config.Mounts[0].MountOptions...)
		}
		check.Equal(r.T, "the options", got, []string{"noexec", "nosuid"})
	})
}

func TestMoreMountOptionsCostNoMoreCalls(t *testing.T) {
	calls := map[int]int64{}
	for _, mounts := range []int{1, 5} {
		withRig(t, critest.Options{Features: &runtimeapi.RuntimeFeatures{MountOptions: true}}, func(r *rig) {
			var asked atomic.Int64
			critest.After(r.cri, func(context.Context, *runtimeapi.StatusRequest) error {
				asked.Add(1)
				return nil
			})
			var options nodekit.ContainerOptions
			for i := range mounts {
				options.Mounts = append(options.Mounts, nodekit.Mount{ContainerPath: fmt.Sprint("/data", i), HostPath: "/tmp", NoDev: true})
			}
			r.must(r.createWith(options))
			calls[mounts] = asked.Load()
		})
	}
	check.Equal(t, "the calls of Status for five mounts", calls[5], calls[1])
}

func TestDefaultSysctlsLeaveTheHostAlone(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*v1.PodSpec)
		want map[string]string
	}{
		"own value": {
			func(s *v1.PodSpec) {
				s.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "net.ipv4.tcp_syncookies", Value: "0"}}}
			},
			map[string]string{"net.ipv4.tcp_syncookies": "0", "kernel.shmall": "5", "kernel.domainname": "d"},
		},
		"host's network": {func(s *v1.PodSpec) { s.HostNetwork = true }, map[string]string{"kernel.shmall": "5"}},
		"host's IPC":     {func(s *v1.PodSpec) { s.HostIPC = true }, map[string]string{"net.ipv4.tcp_syncookies": "1", "kernel.domainname": "d"}},
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			r.opts.DefaultSysctls = map[string]string{"net/ipv4/tcp_syncookies": "1", "kernel.shmall": "5", "kernel.domainname": "d", "user.max_net_namespaces": "0"}
			r.start(newPod("web", v1.RestartPolicyAlways, c.edit))
			check.Equal(r.T, name, r.cri.Sandboxes()[0].Config.Linux.Sysctls, c.want)
		})
	}
	withRig(t, critest.Options{}, func(r *rig) {
		for _, name := range []string{"vm.swappiness", "net.*"} {
			_, err := criruntime.New(r.cri.Client(), criruntime.Options{DefaultSysctls: map[string]string{name: "1"}})
			check.Contains(r.T, "the error", fmt.Sprint(err), "defaultPodSysctls: \""+name)
		}
	})
}
