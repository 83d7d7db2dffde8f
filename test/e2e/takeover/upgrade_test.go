//go:build e2e

package takeover

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// TestUpgradeFromTheLastRelease has a pod of every kind that the last release supports.
func TestUpgradeFromTheLastRelease(t *testing.T) {
	t.Parallel()
	n := newFullNode(t)
	n.StartLastRelease(t)
	n.WaitReady(t)
	n.addClaim(t)
	n.addExclusiveCPU(t)
	n.addVolumes(t)
	n.addResized(t)
	// Beside those, which are Guaranteed and BestEffort, this is Burstable and has a probe, a sidecar and an init container.
	steady := workload("steady")
	steady.Spec.Containers[0].Resources = testbed.Resources("memory=32Mi", "memory=64Mi")
	waitSteady(t, n.add(t, steady, testbed.Outputs{"cat /data/kept": "kept"}))
	crashing := n.CreatePod(t, testbed.NewPod("crashing", testbed.Shell("loop", "exit 3")))
	others := []*testbed.Pod{n.runJob(t, "succeeded", "true", v1.PodSucceeded), n.runJob(t, "failed", "exit 7", v1.PodFailed)}
	others = append(others, n.runStaticPods(t)...)
	n.waitLookedAfter(t, "last-release")
	for _, pod := range n.pods {
		others = append(others, pod.Pod)
	}
	crashing.WaitContainer(t, "loop", "in a back-off", func(s v1.ContainerStatus) bool { return s.RestartCount > 0 && s.State.Waiting != nil })

	n.StopAgent(t)
	objects := map[*testbed.Pod]*v1.Pod{}
	for _, pod := range others {
		objects[pod] = pod.Get(t)
	}
	instances, state, crashes := n.instances(t), n.stateFiles(t), testbed.ContainerStatus(crashing.Get(t), "loop").RestartCount
	for _, name := range []string{"nodekit/manifests.json", "nodekit/allocations.json", "cpu_manager_state", "dra_manager_state"} {
		if state[name] == nil {
			t.Errorf("the last release has not written %s", name)
		}
	}

	n.StartAgent(t)
	n.waitLookedAfter(t, "upgraded")
	passer := n.CreatePod(t, idlePod("passer"))
	passer.WaitReady(t)
	checkCleanedUp(t, n.Node, passer)
	testbed.Eventually(t, "the runtime and the state files to be as they were", func(context.Context) error {
		if diff := cmp.Diff(instances, n.instances(t)); diff != "" {
			return fmt.Errorf("the runtime has changed:\n%s", diff)
		}
		now := n.stateFiles(t)
		for name, content := range state {
			if diff := cmp.Diff(content, now[name]); diff != "" {
				return fmt.Errorf("%s has changed:\n%s", name, diff)
			}
		}
		return nil
	})
	check.Must(t, filepath.WalkDir(n.RootDir, func(path string, _ fs.DirEntry, _ error) error {
		if strings.HasSuffix(path, ".damaged") {
			t.Errorf("a state file was set aside: %s", path)
		}
		return nil
	}))
	for pod, before := range objects {
		after := pod.Get(t)
		check.Equal(t, "the UID of "+pod.Name, after.UID, before.UID)
		check.Equal(t, "the phase of "+pod.Name, after.Status.Phase, before.Status.Phase)
		check.Equal(t, "the containers of "+pod.Name, identity(after), identity(before))
	}
	n.checkHoldings(t)
	crashing.WaitContainer(t, "loop", "tried again", func(s v1.ContainerStatus) bool { return s.RestartCount > crashes })
}

func (n *fullNode) runJob(t *testing.T, name, script string, end v1.PodPhase) *testbed.Pod {
	spec := testbed.NewPod(name, testbed.Shell("main", script))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	job := n.CreatePod(t, spec)
	job.WaitPhase(t, end)
	return job
}

// runStaticPods returns their mirrors.
func (n *fullNode) runStaticPods(t *testing.T) (mirrors []*testbed.Pod) {
	plain, bearer, broken := testbed.NewPod("static", testbed.Sized(testbed.Idle("main"), "memory=16Mi", "")), idlePod("bearer"), idlePod("broken")
	plain.Spec.HostNetwork = true
	plain.Annotations = map[string]string{"text": "<ü> & \u2028 1e3"}
	bearer.UID = "set-by-its-manifest"
	for _, pod := range []*v1.Pod{plain, bearer, broken} {
		n.WriteManifest(t, pod)
		mirrors = append(mirrors, n.MirrorPod(t, pod))
	}
	for _, mirror := range mirrors {
		mirror.WaitReady(t)
	}
	// Only the state file still has this pod.
	testbed.WriteFile(t, filepath.Join(n.ManifestDir, "broken.yaml"), "kind: [")
	return mirrors
}

func (n *fullNode) addResized(t *testing.T) {
	const showLimit = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes"
	pod := n.add(t, testbed.NewPod("resized", testbed.Sized(testbed.Idle("main"), "memory=32Mi", "memory=64Mi")), testbed.Outputs{showLimit: fmt.Sprint(96 << 20)})
	pod.WaitReady(t)
	pod.Update(t, func(pod *v1.Pod) { pod.Spec.Containers[0].Resources = testbed.Resources("memory=48Mi", "memory=96Mi") }, "resize")
	pod.WaitContainer(t, "main", "resized", func(s v1.ContainerStatus) bool {
		return s.Resources != nil && s.Resources.Limits.Memory().Value() == 96<<20
	})
}

func (n *fullNode) addVolumes(t *testing.T) {
	api, namespace := n.Cluster.Client.CoreV1(), n.Cluster.Namespace(t)
	meta, reference := metav1.ObjectMeta{Name: "object"}, v1.LocalObjectReference{Name: "object"}
	testbed.Create(t, api.ConfigMaps(namespace), &v1.ConfigMap{ObjectMeta: meta, Data: map[string]string{"file": "c"}})
	testbed.Create(t, api.Secrets(namespace), &v1.Secret{ObjectMeta: meta, StringData: map[string]string{"file": "s"}})
	binddriver.Claim(t, n.Cluster, "", "local", func(pv *v1.PersistentVolume) {
		pv.Spec.CSI, pv.Spec.Local = nil, &v1.LocalVolumeSource{Path: testbed.HostDir(t)}
		pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpExists}},
		}}}}
	})

	spec := binddriver.Mount(idlePod("volumes"), "local")
	testbed.MountHostDir(spec, "host", testbed.HostDir(t))
	mount(spec, "disk", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	mount(spec, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	mount(spec, "config", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: reference}})
	mount(spec, "secret", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: reference.Name}})
	mount(spec, "projected", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{Secret: &v1.SecretProjection{LocalObjectReference: reference}}, {ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
	}}})
	main := &spec.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts,
		v1.VolumeMount{Name: "disk", MountPath: "/part", SubPath: "part"}, v1.VolumeMount{Name: "config", MountPath: "/key", SubPath: "file"})
	pod := n.add(t, spec, testbed.Outputs{
		"cat /local/file /host/file /disk/file /memory/file /part/file":           "xxxxx",
		"cat /config/file /secret/file /projected/file /key":                      "cssc",
		"test -s /projected/token && echo token; cat /disk/part/file /local/file": "token xx",
	})
	pod.WaitReady(t)
	pod.Exec(t, "main", "for dir in local host disk memory part; do printf x >/$dir/file; done")
}

// instances lists the sandboxes and containers that the runtime has, but for those that come and go in a crash loop.
func (n *fullNode) instances(t *testing.T) (all []string) {
	for _, s := range n.Runtime.Sandboxes(t, "") {
		all = append(all, fmt.Sprint(s.Metadata.Name, " ", s.Id, " ", s.State))
	}
	for _, c := range n.Runtime.Containers(t, "") {
		if c.Metadata.Name != "loop" {
			all = append(all, fmt.Sprint(c.Labels[kubelettypes.KubernetesPodNameLabel], "/", c.Metadata.Name, " ", c.Id, " ", c.State))
		}
	}
	slices.Sort(all)
	return all
}

// stateFiles returns the data of each, by its path in the root directory.
func (n *fullNode) stateFiles(t *testing.T) map[string]any {
	files, root := map[string]any{}, os.DirFS(n.RootDir)
	for _, pattern := range []string{"*_state", "nodekit/*.json"} {
		names, err := fs.Glob(root, pattern)
		check.Must(t, err)
		for _, name := range names {
			content, err := fs.ReadFile(root, name)
			check.Must(t, err)
			var data any
			check.Must(t, json.Unmarshal(content, &data))
			files[name] = data
		}
	}
	return files
}
