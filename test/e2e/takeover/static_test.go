//go:build e2e

package takeover

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func idlePod(name string) *v1.Pod { return testbed.NewPod(name, testbed.Idle("main")) }

// withQuietEdit returns the pod with a change that the runtime can't show.
func withQuietEdit(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Spec.HostAliases = []v1.HostAlias{{IP: "192.0.2.1", Hostnames: []string{"edited"}}}
	return pod
}

func manifestOf(t *testing.T, pod *v1.Pod) string {
	pod = pod.DeepCopy()
	pod.APIVersion, pod.Kind = "v1", "Pod"
	content, err := yaml.Marshal(pod)
	check.Must(t, err)
	return string(content)
}

func staticUID(mirror *v1.Pod) types.UID {
	return types.UID(mirror.Annotations[v1.MirrorPodAnnotationKey])
}

// running is a pod's container "main", as the runtime has it.
type running struct {
	UID                types.UID
	Sandbox, Container string
}

// runningPods returns the node's pods that have a running "main", by the names in their manifests.
func runningPods(t *testing.T, node *testbed.Node) map[string]running {
	pods := map[string]running{}
	for _, c := range node.Runtime.Containers(t, "") {
		if c.Metadata.Name != "main" || c.State != runtimeapi.ContainerState_CONTAINER_RUNNING {
			continue
		}
		name := strings.TrimSuffix(c.Labels[kubelettypes.KubernetesPodNameLabel], "-"+node.Name)
		if _, twice := pods[name]; twice {
			t.Errorf("two pods named %s run at once", name)
		}
		pods[name] = running{types.UID(c.Labels[kubelettypes.KubernetesPodUIDLabel]), c.PodSandboxId, c.Id}
	}
	return pods
}

// waitStarted waits until each named pod runs in another sandbox than before, and returns all that run.
func waitStarted(t *testing.T, node *testbed.Node, before map[string]running, names ...string) (now map[string]running) {
	t.Helper()
	testbed.Eventually(t, "static pods to start", func(context.Context) error {
		now = runningPods(t, node)
		for _, name := range names {
			if pod, runs := now[name]; !runs || pod.Sandbox == before[name].Sandbox {
				return fmt.Errorf("%s has not: %v", name, pod)
			}
		}
		return nil
	})
	return now
}

// waitManaged waits until the agent that runs has pods of these UIDs.
func waitManaged(t *testing.T, node *testbed.Node, uids ...types.UID) {
	t.Helper()
	client := node.HTTPClient(t, "admin", "system:masters")
	testbed.Eventually(t, "the agent to have the pods", func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, node.URL()+"/pods", nil)
		check.Must(t, err)
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		var list v1.PodList
		if err := json.NewDecoder(response.Body).Decode(&list); err != nil {
			return err
		}
		missing := sets.New(uids...)
		for _, pod := range list.Items {
			missing.Delete(pod.UID)
		}
		if missing.Len() > 0 {
			return fmt.Errorf("it lacks %v", sets.List(missing))
		}
		return nil
	})
}

// checkKept requires that the agent that runs has the named pods, in the containers that they had.
func checkKept(t *testing.T, node *testbed.Node, before map[string]running, names ...string) {
	t.Helper()
	for _, name := range names {
		waitManaged(t, node, before[name].UID)
	}
	now := runningPods(t, node)
	for _, name := range names {
		check.Equal(t, "pod "+name, now[name], before[name])
	}
}

// journalled returns a pod that notes its starts and stops in the file that is returned too.
func journalled(t *testing.T, name, script string) (*v1.Pod, func() string) {
	dir := testbed.HostDir(t)
	pod := testbed.NewPod(name, testbed.Shell("main", "trap 'sleep 0.5; echo stop >>/host/journal; exit' TERM; echo start >>/host/journal; "+script))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	testbed.MountHostDir(pod, "host", dir)
	return pod, func() string {
		content, _ := os.ReadFile(filepath.Join(dir, "journal")) // There is none at first.
		return strings.Join(strings.Fields(string(content)), " ")
	}
}

func TestStaticPodsThereAndBack(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	inDir := func(name string) string { return filepath.Join(node.ManifestDir, name) }

	plain, rewritten, bearer := idlePod("plain"), workload("rewritten"), idlePod("bearer")
	plain.Spec.Containers[0].Env = []v1.EnvVar{{Name: "A", Value: "<ü>"}, {Name: "B", Value: "$(A) $$"}, {Name: "EMPTY"}}
	rewritten.Spec.Containers[0].Command = testbed.Idle("main").Command
	rewritten.Spec.PriorityClassName = "system-node-critical"
	rewritten.Labels = map[string]string{"tier": "control-plane"}
	bearer.UID = "set-by-its-manifest"
	edited, editedJournal := journalled(t, "edited", "while :; do sleep 3600 & wait; done")
	job, jobJournal := journalled(t, "job", "true")
	job.Spec.RestartPolicy = v1.RestartPolicyNever
	for _, pod := range []*v1.Pod{plain, rewritten, bearer, edited, job} {
		node.WriteManifest(t, pod)
	}
	// The agent by itself would skip the first of these, and refuse the second.
	backup, bundled := idlePod("backup"), idlePod("bundled")
	testbed.WriteFile(t, inDir("backup.yaml.bak"), manifestOf(t, backup))
	testbed.WriteFile(t, inDir("bundled.yaml"), manifestOf(t, bundled)+"---\napiVersion: v1\nkind: Service\n")
	older := filepath.Join(testbed.HostDir(t), "edited.yaml")
	testbed.WriteFile(t, older, manifestOf(t, withQuietEdit(edited)))

	node.StartKubelet(t)
	kept := []string{"plain", "rewritten", "backup", "bundled"}
	mirrors := map[*testbed.Pod]*v1.Pod{}
	for _, pod := range []*v1.Pod{plain, rewritten, backup, bundled} {
		mirror := node.MirrorPod(t, pod)
		mirrors[mirror] = mirror.WaitReady(t)
	}
	node.MirrorPod(t, edited).WaitReady(t)
	node.MirrorPod(t, bearer).WaitReady(t)
	jobUID := staticUID(node.MirrorPod(t, job).WaitPhase(t, v1.PodSucceeded))
	before := runningPods(t, node)
	checkAllKept := func() {
		t.Helper()
		waitManaged(t, node, jobUID)
		checkKept(t, node, before, kept...)
		for mirror, first := range mirrors {
			check.Equal(t, "the UID of the mirror "+mirror.Name, mirror.WaitReady(t).UID, first.UID)
		}
		check.Equal(t, "the job's journal", jobJournal(), "start")
	}
	check.Equal(t, "--check", runAgent(t, node, "--check"), "All that this node uses is supported.\n<nil>")

	t.Log("to the agent, with edits while neither runs")
	node.StopAgent(t)
	node.WriteManifest(t, rewritten)
	node.WriteManifest(t, withQuietEdit(bearer))
	check.Must(t, os.Rename(older, inDir("edited.yaml")))
	output := runAgent(t, node, "--check")
	check.Contains(t, "--check", output, "/edited-"+node.Name+": its manifest differs from its mirror pod\n    It is recreated.")
	check.Contains(t, "--check", output, "/bearer-"+node.Name+": its manifest differs")
	for _, name := range kept {
		if strings.Contains(output, name) {
			t.Errorf("--check names %s:\n%s", name, output)
		}
	}
	node.StartAgent(t)
	waitStarted(t, node, before, "edited", "bearer")
	checkAllKept()
	node.MirrorPod(t, edited).Wait(t, "edited", func(pod *v1.Pod) bool { return len(pod.Spec.HostAliases) > 0 && testbed.IsReady(pod) })
	check.Equal(t, "the edited pod's journal", editedJournal(), "start stop start")

	t.Log("a new sandbox has the adopted UID")
	_, err := node.Runtime.CRI.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: before["plain"].Sandbox})
	check.Must(t, err)
	restarted := waitStarted(t, node, before, "plain")["plain"]
	check.Equal(t, "the UID", restarted.UID, before["plain"].UID)
	before["plain"] = restarted

	t.Log("back to the kubelet")
	node.KillAgent(t)
	underAgent := runningPods(t, node)
	node.RemoveManifest(t, "edited") // The agent has started this one, under a UID that no kubelet would give it.
	node.WriteManifest(t, idlePod("late"))
	node.StartKubelet(t)
	node.MirrorPod(t, idlePod("late")).WaitReady(t)
	checkAllKept()
	checkKept(t, node, underAgent, "bearer")

	t.Log("to the agent again")
	node.StopAgent(t)
	underKubelet := runningPods(t, node)
	node.WriteManifest(t, idlePod("last"))
	node.StartAgent(t)
	waitStarted(t, node, underKubelet, "last")
	checkAllKept()
	checkKept(t, node, underKubelet, "bearer", "late")
}

func TestStaticPodsWithNoAPIServer(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true})
	link, older := filepath.Join(node.ManifestDir, "linked.yaml"), testbed.HostDir(t)
	testbed.WriteFile(t, filepath.Join(older, "first"), manifestOf(t, idlePod("linked")))
	testbed.WriteFile(t, filepath.Join(older, "second"), manifestOf(t, withQuietEdit(idlePod("linked"))))
	check.Must(t, os.Symlink(filepath.Join(older, "first"), link))
	node.WriteManifest(t, idlePod("kept"))
	node.WriteManifest(t, idlePod("edited"))
	node.StartKubelet(t)
	before := waitStarted(t, node, nil, "kept", "edited", "linked")

	node.StopAgent(t)
	check.Must(t, os.Remove(link))
	check.Must(t, os.Symlink(filepath.Join(older, "second"), link))
	node.StartAgent(t)
	waitStarted(t, node, before, "linked")
	checkKept(t, node, before, "kept", "edited")

	t.Log("from here on, the agent's own record tells")
	node.KillAgent(t)
	node.WriteManifest(t, idlePod("kept"))
	node.WriteManifest(t, withQuietEdit(idlePod("edited")))
	node.StartAgent(t)
	beforeReboot := waitStarted(t, node, before, "edited")
	checkKept(t, node, before, "kept")

	node.Reboot(t)
	node.StartAgent(t)
	after := waitStarted(t, node, beforeReboot, slices.Collect(maps.Keys(before))...)
	check.Equal(t, "the UID after a reboot", after["kept"].UID, before["kept"].UID)
}

// With another staticPodPath, the files' times say nothing about what runs.
func TestRuntimeTellsOfOlderManifests(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node, other := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true}), testbed.HostDir(t)
	for name, edit := range map[string]func(*v1.Container){
		"same":    func(*v1.Container) {},
		"command": func(c *v1.Container) { c.Command[2] = "true; " + c.Command[2] },
		"env":     func(c *v1.Container) { c.Env[0].Value = "two" },
	} {
		pod := idlePod(name)
		pod.Spec.Containers[0].Env = []v1.EnvVar{{Name: "VERSION", Value: "one"}}
		node.WriteManifest(t, pod)
		edit(&pod.Spec.Containers[0])
		testbed.WriteFile(t, filepath.Join(other, name), manifestOf(t, pod))
	}
	node.StartKubelet(t)
	before := waitStarted(t, node, nil, "same", "command", "env")
	node.StopAgent(t)
	node.Flags = append(node.Flags, "--pod-manifest-path="+other)
	node.StartAgent(t)
	waitStarted(t, node, before, "command", "env")
	checkKept(t, node, before, "same")
}

// A kubelet before 1.34 lets static pods refer to API objects. They never get mirrors.
func TestStaticPodThatOnlyAnOlderKubeletAccepts(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node, pod := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true}), idlePod("older")
	pod.Spec.ServiceAccountName, pod.Spec.ImagePullSecrets = "default", []v1.LocalObjectReference{{Name: "registry"}}
	node.WriteManifest(t, pod)
	flags := node.Flags
	node.Flags = append(slices.Clone(flags), "--feature-gates=PreventStaticPodAPIReferences=false")
	node.StartKubelet(t)
	before := waitStarted(t, node, nil, "older")
	node.StopAgent(t)
	node.Flags = flags
	node.StartAgent(t)
	node.CreatePod(t, idlePod("later")).WaitReady(t)
	checkKept(t, node, before, "older")

	node.Runtime.Ctr(t, "tasks", "kill", "--signal", "KILL", before["older"].Container)
	testbed.Eventually(t, "its container to be restarted", func(context.Context) error {
		if now, runs := runningPods(t, node)["older"]; !runs || now.Container == before["older"].Container {
			return fmt.Errorf("it is %v", now)
		}
		return nil
	})
}
