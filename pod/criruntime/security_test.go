package criruntime_test

import (
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
)

func sysctl(name string) func(*v1.PodSpec) {
	return func(spec *v1.PodSpec) {
		spec.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: name, Value: "1"}}}
	}
}

func secured(context v1.SecurityContext) func(*v1.PodSpec) {
	return func(spec *v1.PodSpec) { spec.Containers[0].SecurityContext = &context }
}

func image(name string) func(*v1.PodSpec) {
	return func(spec *v1.PodSpec) { spec.Containers[0].Image = name }
}

func TestWhatCannotBeEnforcedDoesNotStart(t *testing.T) {
	type edits = []func(*v1.PodSpec)
	nonRoot := secured(v1.SecurityContext{RunAsNonRoot: new(true)})
	for name, test := range map[string]struct {
		edits edits
		want  string // in the status; empty if the container runs
	}{
		"safe sysctl":          {edits{sysctl("net/ipv4/tcp_syncookies")}, ""},
		"allowed sysctl":       {edits{sysctl("kernel.msgmax")}, ""},
		"unsafe sysctl":        {edits{sysctl("net.core.somaxconn")}, "spec.securityContext.sysctls[0]"},
		"sysctl of the host":   {edits{sysctl("kernel.msgmax"), func(s *v1.PodSpec) { s.HostIPC = true }}, "host ipc"},
		"root image":           {edits{nonRoot}, "image will run as root"},
		"named user":           {edits{nonRoot, image("named")}, "non-numeric user (www)"},
		"numbered user":        {edits{nonRoot, image("numbered")}, ""},
		"user that wraps to 0": {edits{nonRoot, image("wraps")}, "out of range"},
		"root by request":      {edits{secured(v1.SecurityContext{RunAsNonRoot: new(true), RunAsUser: new(int64(0))})}, "breaks non-root policy"},
		"profile elsewhere": {edits{secured(v1.SecurityContext{SeccompProfile: &v1.SeccompProfile{
			Type: v1.SeccompProfileTypeLocalhost, LocalhostProfile: new("../lax.json"),
		}})}, "seccompProfile.localhostProfile"},
		"strict groups on an old runtime": {edits{func(s *v1.PodSpec) {
			s.SecurityContext = &v1.PodSecurityContext{SupplementalGroupsPolicy: new(v1.SupplementalGroupsPolicyStrict)}
		}}, "supplementalGroupsPolicy"},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, critest.Options{Legacy: true}, func(r *rig) {
				for _, image := range []*runtimeapi.Image{
					{Id: "named", Username: "www"}, {Id: "numbered", Uid: &runtimeapi.Int64Value{Value: 7}}, {Id: "wraps", Uid: &runtimeapi.Int64Value{Value: 1 << 32}},
				} {
					image.RepoTags = []string{"docker.io/library/" + image.Id + ":latest"}
					r.cri.AddImage(image)
				}
				r.opts.AllowedUnsafeSysctls = []string{"kernel.msg*"}
				pod := newPod("p", v1.RestartPolicyAlways, test.edits...)
				r.start(pod)
				if got := r.status(pod).String(); !strings.Contains(got, test.want) || (len(r.cri.Containers()) == 1) != (test.want == "") {
					r.Errorf("%d containers, and the status %s", len(r.cri.Containers()), got)
				}
			})
		})
	}
}

func TestContainerSecurityOverridesThePods(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.opts.SeccompDefault = true
		pod := newPod("p", v1.RestartPolicyAlways, secured(v1.SecurityContext{
			RunAsUser: new(int64(2)), SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeLocalhost, LocalhostProfile: new("strict.json")},
		}), func(spec *v1.PodSpec) {
			spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1)), SELinuxOptions: &v1.SELinuxOptions{Level: "s0:c1"}}
			spec.Containers = append(spec.Containers, v1.Container{Name: "plain", Image: "app"})
		})
		pod.Labels = map[string]string{"io.kubernetes.pod.uid": "another"}
		r.start(pod)
		own, plain := r.cri.Containers()[0].Config.Linux.SecurityContext, r.cri.Containers()[1].Config.Linux.SecurityContext
		if own.RunAsUser.Value != 2 || own.Seccomp.LocalhostRef != filepath.Join(r.opts.RootDir, "seccomp/strict.json") || own.SelinuxOptions.Level != "s0:c1" {
			r.Errorf("with its own context: %v", own)
		}
		if plain.RunAsUser.Value != 1 || plain.Seccomp.ProfileType != runtimeapi.SecurityProfile_RuntimeDefault || plain.NamespaceOptions.Pid != runtimeapi.NamespaceMode_CONTAINER {
			r.Errorf("with the pod's: %v", plain)
		}
		if got := r.cri.Sandboxes()[0].Config.Labels["io.kubernetes.pod.uid"]; got != string(pod.UID) {
			r.Errorf("the pod poses as %q", got)
		}
	})
}

func TestBadOptions(t *testing.T) {
	cri := critest.Start(critest.Options{})
	defer cri.Close()
	for want, opts := range map[string]criruntime.Options{
		`"vm.swappiness"`: {AllowedUnsafeSysctls: []string{"vm.swappiness"}},
		`"net.*.mtu"`:     {AllowedUnsafeSysctls: []string{"net.*.mtu"}},
		`"logs"`:          {PodLogsDir: "logs"},
	} {
		if _, err := criruntime.New(cri.Client(), opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error naming %s", err, want)
		}
	}
}
