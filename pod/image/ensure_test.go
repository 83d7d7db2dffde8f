package image

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPullPolicies(t *testing.T) {
	for name, test := range map[string]struct {
		policy  v1.PullPolicy
		present bool
		calls   int
		events  []string
		waiting string
	}{
		"Always, present":       {v1.PullAlways, true, 2, []string{"Pulling", "Pulled"}, ""},
		"Always, absent":        {v1.PullAlways, false, 2, []string{"Pulling", "Pulled"}, ""},
		"IfNotPresent, present": {v1.PullIfNotPresent, true, 1, []string{"Pulled"}, ""},
		"IfNotPresent, absent":  {v1.PullIfNotPresent, false, 3, []string{"Pulling", "Pulled"}, ""},
		"Never, present":        {v1.PullNever, true, 1, []string{"Pulled"}, ""},
		"Never, absent":         {v1.PullNever, false, 1, []string{"ErrImageNeverPull", "Failed"}, "ErrImageNeverPull"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Options{})
			if test.present {
				r.addImage("web", 1)
			}
			image, err := r.configure(r.ctx, newPod("pod"), tagOf("web"), test.policy)
			equal(t, "calls to the runtime", r.runtime.Calls(), test.calls)
			equal(t, "events", r.reasons(), test.events)
			if test.waiting != "" {
				equal(t, "reason", waitOf(t, err).Reason, test.waiting)
				return
			}
			check.Must(t, err)
			equal(t, "image", image.Ref, "sha256:"+r.images()[0])
		})
	}
}

func TestImageUser(t *testing.T) {
	for want, image := range map[string]*runtimeapi.Image{"": {}, "0": {Uid: &runtimeapi.Int64Value{}}, "www": {Username: "www"}} {
		r := newRig(t, Options{})
		image.Id, image.RepoTags = "sha256:web", []string{web}
		r.runtime.AddImage(image)
		got, err := r.EnsureImage(r.ctx, newPod("pod"), v1.ImageVolumeSource{Reference: web, PullPolicy: v1.PullNever}, nil)
		check.Must(t, err)
		equal(t, "image", got, nodekit.Image{Ref: "sha256:web", User: want})
	}
}

func TestWhatTheRuntimeIsAsked(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	r := newRig(t, Options{})
	for written, want := range map[string]string{
		"web": "web:latest", "registry.test:5000/web": "registry.test:5000/web:latest", web: web, "web" + digest: "web" + digest, web + digest: web + digest,
	} {
		// An earlier hook has replaced the name, as one for a mirror would.
		check.Must(t, r.ConfigureContainer(r.ctx, nodekit.ContainerArgs{
			Pod: newPod("pod"), Container: &v1.Container{Image: "replaced", ImagePullPolicy: v1.PullAlways},
			Sandbox: &nodekit.SandboxOptions{RuntimeHandler: "kata"}, Options: &nodekit.ContainerOptions{Image: nodekit.Image{Ref: written}},
		}))
		pull := r.takePulls()[0]
		equal(t, "name, name as written, handler and namespace",
			[]string{pull.GetImage().GetImage(), pull.GetImage().GetUserSpecifiedImage(), pull.GetImage().GetRuntimeHandler(), pull.GetSandboxConfig().GetMetadata().GetNamespace()},
			[]string{want, written, "kata", "default"})
	}
}

func TestInvalidNameAppearsInTheError(t *testing.T) {
	r := newRig(t, Options{})
	for _, name := range []string{"", "Web", "web:", " web", "https://registry.test/web", "web@sha256:abc", "web@md5:" + strings.Repeat("a", 32)} {
		wait := waitOf(t, r.pull(newPod("pod"), name))
		equal(t, "reason for "+name, wait.Reason, "InvalidImageName")
		contains(t, wait, `"`+name+`"`)
	}
	equal(t, "calls to the runtime", r.runtime.Calls(), 0)
}

func TestRuntimeThatCannotInspect(t *testing.T) {
	r := newRig(t, Options{})
	critest.Before(r.runtime, func(context.Context, *runtimeapi.ImageStatusRequest) error { return errors.New("store is locked") })
	_, err := r.configure(r.ctx, newPod("pod"), web, v1.PullIfNotPresent)
	equal(t, "reason", waitOf(t, err).Reason, "ImageInspectError")
	contains(t, err, web, "store is locked")
	equal(t, "pulls", len(r.takePulls()), 0)
}

func TestReasonsOfCRIO(t *testing.T) {
	for _, reason := range []string{"RegistryUnavailable", "SignatureValidationFailed"} {
		r := newRig(t, Options{})
		r.failPulls(reason + ": details")
		equal(t, "reason", waitOf(t, r.pull(newPod("pod"), web)).Reason, reason)
	}
}

func TestBackOff(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		pod := newPod("pod")
		// follow retries when told to, and returns the seconds between so many pulls.
		follow := func(pulls int) (gaps []float64) {
			for last := (time.Time{}); ; {
				wait := waitOf(t, r.pull(pod, web))
				if len(r.takePulls()) == 0 {
					equal(t, "reason between pulls", wait.Reason, "ImagePullBackOff")
					contains(t, wait, web, "not found")
				} else {
					equal(t, "reason after a pull", wait.Reason, "ErrImagePull")
					if !last.IsZero() {
						gaps = append(gaps, time.Since(last).Seconds())
					}
					if last = time.Now(); len(gaps) == pulls-1 {
						return gaps
					}
				}
				time.Sleep(wait.RetryAfter)
			}
		}
		mend := r.failPulls("not found")
		equal(t, "gaps", follow(8), []float64{10, 20, 40, 80, 160, 300, 300})
		equal(t, "first events", r.reasons()[:6], []string{"Pulling", "Failed", "BackOff", "Pulling", "Failed", "BackOff"})

		mend()
		check.Must(t, r.pull(newPod("other"), web))
		check.Must(t, r.pull(pod, tagOf("other")))
		equal(t, "reason for the same pod and image", waitOf(t, r.pull(pod, web)).Reason, "ImagePullBackOff")
		_, err := r.configure(r.ctx, pod, web, v1.PullIfNotPresent)
		check.Must(t, err)

		time.Sleep(pullBackOff.Max)
		check.Must(t, r.pull(pod, web))
		r.takePulls()
		r.failPulls("not found")
		equal(t, "gaps after a success", follow(2), []float64{10})

		check.Must(t, r.CleanUpPod(r.ctx, nodekit.EndArgs{UID: pod.UID}))
		equal(t, "gaps in the pod's next life", follow(2), []float64{10})
	})
}

func TestContainersOfAPodCountOneFailure(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		pulls, pod := r.gatePulls(), newPod("pod")
		mend := r.failPulls("not found")
		first, second := r.begin(r.ctx, pod, web), r.begin(r.ctx, pod, web)
		close(pulls)
		equal(t, "reasons", []string{waitOf(t, <-first).Reason, waitOf(t, <-second).Reason}, []string{"ErrImagePull", "ErrImagePull"})
		mend()
		time.Sleep(pullBackOff.Initial)
		check.Must(t, r.pull(pod, web))
	})
}

func TestInvalidOptions(t *testing.T) {
	client := newRig(t, Options{}).client
	for want, options := range map[string]Options{
		"MaxParallelPulls":            {MaxParallelPulls: -1},
		"GC.HighPercent":              {GC: GCPolicy{HighPercent: 101}},
		"GC.LowPercent":               {GC: GCPolicy{HighPercent: 80, LowPercent: 80}},
		"GC.MinAge":                   {GC: GCPolicy{MinAge: -1}},
		`"Pause"`:                     {SandboxImage: "Pause"},
		`"Sometimes"`:                 {Verification: "Sometimes"},
		"VerificationAllowlist needs": {VerificationAllowlist: []string{"web"}},
		`[1]: "web:1"`:                {Verification: NeverVerifyAllowlistedImages, VerificationAllowlist: []string{"web", "web:1"}},
		`[0]: "team/w*"`:              {Verification: NeverVerifyAllowlistedImages, VerificationAllowlist: []string{"team/w*"}},
		`[0]: "/*"`:                   {Verification: NeverVerifyAllowlistedImages, VerificationAllowlist: []string{"/*"}},
		"ProviderBinDir":              {ProviderConfig: "providers.yaml"},
	} {
		_, err := New("node-1", client, options)
		contains(t, err, want)
	}
}
