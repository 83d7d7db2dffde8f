//go:build e2e

package critest_test

import (
	"testing"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestContractOnContainerd(t *testing.T) {
	for _, version := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			runtime := testbed.NewRuntime(t, version)
			client, err := criclient.New(runtime.Endpoint, criclient.Options{})
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { client.Close() })
			runContract(t, subject{
				client:       client,
				legacy:       version == testbed.Containerd16,
				image:        testbed.BusyboxImage,
				cgroupParent: runtime.CgroupRoot,
				pullable: func(t *testing.T) string {
					return testbed.NewRegistry(t, nil).Push(t, testbed.Image{
						Name: "pulled:1", Files: map[string]testbed.File{"/pulled": {Content: "makes the ID unique"}},
					})
				},
				killSandbox: func(t *testing.T, id string) { runtime.Ctr(t, "tasks", "kill", "--signal", "SIGKILL", id) },
				down:        func(t *testing.T) { runtime.Kill(t) },
				up:          func(t *testing.T) { runtime.Start(t) },
			})
		})
	}
}
