//go:build e2e

package security

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	oci "github.com/google/go-containerregistry/pkg/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const ids = "id -u; id -g; id -G | tr ' ' '\\n' | sort -n"

// confined returns an idle container with a security context.
func confined(name string, security v1.SecurityContext) v1.Container {
	c := testbed.Idle(name)
	c.SecurityContext = &security
	return c
}

// withImageUser gives a container an image that runs as user. In it, app is user 1234 of group
// 2345, and also a member of group 50.
func withImageUser(t *testing.T, node *testbed.Node, user string, c v1.Container) v1.Container {
	t.Helper()
	c.Image = "nodekit.test/" + node.Cluster.Namespace(t) + "/" + c.Name + ":1"
	node.Runtime.Import(t, testbed.Image{Name: c.Image, Config: oci.Config{User: user}, Files: map[string]testbed.File{
		"/etc/passwd": {Content: "root:x:0:0::/:/bin/sh\napp:x:1234:2345::/:/bin/sh\n"},
		"/etc/group":  {Content: "root:x:0:\napp:x:2345:\nstaff:x:50:app\n"},
	}})
	return c
}

func TestContainerOverridesThePodsUser(t *testing.T) {
	t.Parallel()
	spec := testbed.NewPod("users",
		testbed.Idle("inherits"),
		confined("user", v1.SecurityContext{RunAsUser: new(int64(1001))}),
		confined("root", v1.SecurityContext{RunAsUser: new(int64(0)), RunAsGroup: new(int64(0)), RunAsNonRoot: new(false)}),
	)
	spec.Spec.SecurityContext = &v1.PodSecurityContext{
		RunAsUser: new(int64(1000)), RunAsGroup: new(int64(2000)), RunAsNonRoot: new(true),
		FSGroup: new(int64(3000)), SupplementalGroups: []int64{4000, 5000},
	}
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	ready := pod.WaitReady(t)
	pod.Expect(t, "inherits", testbed.Outputs{ids: "1000 2000 2000 3000 4000 5000"})
	pod.Expect(t, "user", testbed.Outputs{ids: "1001 2000 2000 3000 4000 5000"})
	pod.Expect(t, "root", testbed.Outputs{ids: "0 0 0 3000 4000 5000"})

	want := &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: 1001, GID: 2000, SupplementalGroups: []int64{2000, 3000, 4000, 5000}}}
	if diff := cmp.Diff(want, testbed.ContainerStatus(ready, "user").User); diff != "" {
		t.Errorf("the user in the status (-want +got):\n%s", diff)
	}
}

func TestImageChoosesTheUser(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	pod := node.CreatePod(t, testbed.NewPod("image",
		testbed.Idle("none"),
		withImageUser(t, node, "app", testbed.Idle("name")),
		withImageUser(t, node, "77:88", testbed.Idle("numbers")),
		withImageUser(t, node, "app", confined("group", v1.SecurityContext{RunAsGroup: new(int64(9))})),
	))
	pod.WaitReady(t)
	pod.Expect(t, "none", testbed.Outputs{ids: "0 0 0"})
	pod.Expect(t, "name", testbed.Outputs{ids: "1234 2345 50 2345"})
	pod.Expect(t, "numbers", testbed.Outputs{"id -u": "77"})
	pod.Expect(t, "group", testbed.Outputs{ids: "1234 9 9 50"})
}

func TestStrictGroupsLeaveOutTheImages(t *testing.T) {
	t.Parallel()
	strict := func(t *testing.T, node *testbed.Node) *testbed.Pod {
		spec := testbed.NewPod("strict", withImageUser(t, node, "app", testbed.Idle("main")))
		spec.Spec.SecurityContext = &v1.PodSecurityContext{SupplementalGroups: []int64{4000}, SupplementalGroupsPolicy: new(v1.SupplementalGroupsPolicyStrict)}
		return node.CreatePod(t, spec)
	}
	t.Run("enforced", func(t *testing.T) {
		t.Parallel()
		pod := strict(t, testbed.SharedNodeOn(t, testbed.Containerd2))
		pod.WaitReady(t)
		pod.Expect(t, "main", testbed.Outputs{ids: "1234 2345 2345 4000"})
	})
	t.Run("refused by an old runtime", func(t *testing.T) {
		t.Parallel()
		status := strict(t, testbed.SharedNodeOn(t, testbed.Containerd16)).WaitPhase(t, v1.PodFailed).Status
		check.Contains(t, "the reason", status.Reason, "SupplementalGroupsPolicyNotSupported")
	})
}

func TestRunAsNonRoot(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	spec := testbed.NewPod("non-root",
		testbed.Idle("root-image"),
		withImageUser(t, node, "0:5", testbed.Idle("zero-image")),
		withImageUser(t, node, "app", testbed.Idle("named-image")),
		withImageUser(t, node, "1234", confined("asks-for-root", v1.SecurityContext{RunAsUser: new(int64(0))})),
		withImageUser(t, node, "1234", testbed.Idle("numeric-image")),
	)
	spec.Spec.SecurityContext = &v1.PodSecurityContext{RunAsNonRoot: new(true)}
	pod := node.CreatePod(t, spec)

	for name, message := range map[string]string{
		"root-image":    "container has runAsNonRoot and image will run as root",
		"zero-image":    "container has runAsNonRoot and image will run as root",
		"named-image":   "image has non-numeric user (app), cannot verify user is non-root",
		"asks-for-root": "container's runAsUser breaks non-root policy",
	} {
		check.Contains(t, "why "+name+" waits", waitingFor(t, pod, name, "CreateContainerConfigError"), message)
	}
	pod.WaitContainer(t, "numeric-image", "running", func(s v1.ContainerStatus) bool { return s.State.Running != nil })
	pod.Expect(t, "numeric-image", testbed.Outputs{"id -u": "1234"})
	if created := node.Runtime.Containers(t, pod.UID); len(created) != 1 {
		t.Errorf("the runtime has %d containers, want only the one that is not root", len(created))
	}
}

// waitingFor returns the message of a container once it waits for the given reason.
func waitingFor(t *testing.T, pod *testbed.Pod, container, reason string) string {
	t.Helper()
	return pod.WaitContainer(t, container, "waiting with "+reason, func(s v1.ContainerStatus) bool {
		return s.State.Waiting != nil && s.State.Waiting.Reason == reason
	}).State.Waiting.Message
}
