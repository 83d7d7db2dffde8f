package logs_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/logs"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var epoch = time.Date(2026, 1, 2, 15, 4, 5, 0, time.UTC)

// record is one line of a log file, written some seconds after epoch.
func record(second int, stream, tag, text string) string {
	return fmt.Sprintf("%s %s %s %s\n", epoch.Add(time.Duration(second)*time.Second).Format(time.RFC3339Nano), stream, tag, text)
}

func line(text string) string { return record(0, "stdout", "F", text) }

// rig is a running container whose log the test writes.
type rig struct {
	*critest.Runtime
	pods   *store.Store
	id     nodekit.ContainerID
	path   string
	reader *logs.Reader
}

// startRig has the runtime make a new file when asked to reopen the log.
func startRig(dir string) *rig {
	r := &rig{Runtime: critest.Start(critest.Options{Images: []string{"busybox"}}), pods: store.New(), path: filepath.Join(dir, "0.log")}
	sandbox := r.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "web", Namespace: "default", Uid: "uid"}, LogDirectory: dir,
	}, runtimeapi.PodSandboxState_SANDBOX_READY)
	r.id = nodekit.ContainerID{Runtime: "critest", ID: r.AddContainer(sandbox, &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main"}, Image: &runtimeapi.ImageSpec{Image: "busybox"}, LogPath: "0.log",
		Labels: map[string]string{"io.kubernetes.pod.uid": "uid"},
	}, runtimeapi.ContainerState_CONTAINER_RUNNING)}
	critest.After(r.Runtime, func(context.Context, *runtimeapi.ReopenContainerLogRequest) error { return appendTo(r.path, "") })

	pod := &v1.Pod{}
	pod.UID = "uid"
	r.pods.Put(nodekit.SourceAPI, pod)
	r.pods.SetStatus(pod.UID, &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{
		{Name: "main", ContainerID: r.id.String(), State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}},
	}})
	return r
}

func newRig(t *testing.T, content string) *rig {
	t.Helper()
	r := startRig(t.TempDir())
	t.Cleanup(r.Close)
	var err error
	if r.reader, err = logs.NewReader(r.Client(), logs.ReaderOptions{}); err != nil {
		t.Fatal(err)
	}
	check.Must(t, appendTo(r.path, content))
	return r
}

func appendTo(path, content string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}
