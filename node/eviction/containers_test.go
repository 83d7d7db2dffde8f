package eviction

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/store"
)

func TestOnlyDispensableContainersAreRemoved(t *testing.T) {
	runtime, pods, logs := critest.Start(critest.Options{}), store.New(), t.TempDir()
	t.Cleanup(runtime.Close)
	done := v1.PodStatus{Phase: v1.PodSucceeded}
	for name, c := range map[string]struct {
		source         nodekit.PodSource
		own, published v1.PodStatus
	}{
		"done":        {nodekit.SourceAPI, done, done},
		"evicted":     {nodekit.SourceAPI, v1.PodStatus{Phase: v1.PodFailed, Reason: "Evicted"}, v1.PodStatus{}},
		"restarting":  {nodekit.SourceAPI, v1.PodStatus{Phase: v1.PodRunning}, v1.PodStatus{}},
		"static":      {nodekit.SourceFile, done, done},
		"unpublished": {nodekit.SourceAPI, done, v1.PodStatus{}},
	} {
		pod := newPod(name, func(p *v1.Pod) { p.Status = c.published })
		pods.Put(c.source, pod)
		pods.SetStatus(pod.UID, &c.own)
		sandbox := runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
			Metadata: &runtimeapi.PodSandboxMetadata{Name: name, Uid: name}, LogDirectory: logs,
		}, runtimeapi.PodSandboxState_SANDBOX_NOTREADY)
		runtime.AddContainer(sandbox, &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: name}, LogPath: name + ".log",
			Labels: map[string]string{kubelettypes.KubernetesPodUIDLabel: name},
		}, runtimeapi.ContainerState_CONTAINER_EXITED)
	}
	for _, name := range []string{"done.log", "done.log.20250101-000000.gz", "done.logbook", "static.log"} {
		equal(t, "writing", os.WriteFile(filepath.Join(logs, name), nil, 0o600), nil)
	}

	removed, err := ContainerRemover(pods, runtime.Client())(t.Context())
	equal(t, "result", []any{removed, err}, []any{2, nil})
	var left []string
	for _, c := range runtime.Containers() {
		left = append(left, c.Config.Metadata.Name)
	}
	slices.Sort(left)
	equal(t, "containers", left, []string{"restarting", "static", "unpublished"})
	files, _ := filepath.Glob(logs + "/*")
	equal(t, "logs", files, []string{logs + "/done.logbook", logs + "/static.log"})
}
