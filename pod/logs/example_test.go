package logs_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/logs"
)

func Example() {
	dir, err := os.MkdirTemp("", "logs")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	// A container in a fake runtime, and its log.
	runtime := critest.Start(critest.Options{Images: []string{"busybox"}})
	defer runtime.Close()
	sandbox := runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "shop", Name: "web", Uid: "1"}, LogDirectory: dir,
	}, runtimeapi.PodSandboxState_SANDBOX_READY)
	id := nodekit.ContainerID{Runtime: "critest", ID: runtime.AddContainer(sandbox, &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main"}, Image: &runtimeapi.ImageSpec{Image: "busybox"}, LogPath: "0.log",
	}, runtimeapi.ContainerState_CONTAINER_RUNNING)}
	path := filepath.Join(dir, "0.log")
	err = os.WriteFile(path, []byte(`2026-01-02T15:04:05.1Z stdout F starting
2026-01-02T15:04:06.2Z stderr P out of
2026-01-02T15:04:06.3Z stderr F  disk
`), 0o640)
	if err != nil {
		log.Fatal(err)
	}

	// As for kubectl logs --tail=1 --timestamps.
	options := &v1.PodLogOptions{TailLines: new(int64(1)), Timestamps: true}
	reader, err := logs.NewReader(runtime.Client(), logs.ReaderOptions{})
	if err != nil {
		log.Fatal(err)
	}
	if err := reader.ReadLog(context.Background(), id, options, os.Stdout); err != nil {
		log.Fatal(err)
	}

	// As for a termination message.
	message, err := logs.Tail(path, 80, 5)
	fmt.Printf("%q %v\n", message, err)
	// Output:
	// 2026-01-02T15:04:06.200000000Z out of disk
	// "disk\n" <nil>
}
