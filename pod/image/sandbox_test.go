package image

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestSandboxImageIsPulledAheadWithTheNodesCredentials(t *testing.T) {
	config := writeFile(t, t.TempDir(), "config.json", login("node"))
	withRig(t, Options{SandboxImage: tagOf("pause"), DockerConfigFiles: []string{config}}, func(t *testing.T, r *rig) {
		pulls, began := r.gatePulls(), time.Now()
		r.run()
		time.AfterFunc(3*time.Second, func() { close(pulls) })
		check.Must(t, r.ConfigureSandbox(r.ctx, nodekit.SandboxArgs{}))
		equal(t, "wait of the first sandbox", time.Since(began), 3*time.Second)

		time.Sleep(time.Hour)
		synctest.Wait()
		_, err := r.ReclaimUnused(r.ctx)
		check.Must(t, err)
		equal(t, "images", len(r.images()), 1)
		equal(t, "users", r.takeUsers(), []string{"node"})
	})
}

func TestSandboxesOutwaitAHungPull(t *testing.T) {
	withRig(t, Options{SandboxImage: tagOf("pause")}, func(t *testing.T, r *rig) {
		r.gatePulls()
		r.run()
		began := time.Now()
		for range 2 {
			check.Must(t, r.ConfigureSandbox(r.ctx, nodekit.SandboxArgs{}))
		}
		equal(t, "wait of two sandboxes", time.Since(began), sandboxImageWait)
	})
}

func TestSandboxImageIsRetried(t *testing.T) {
	withRig(t, Options{SandboxImage: tagOf("pause")}, func(t *testing.T, r *rig) {
		mend, began := r.failPulls("registry is down"), time.Now()
		r.run()
		check.Must(t, r.ConfigureSandbox(r.ctx, nodekit.SandboxArgs{}))
		equal(t, "wait of the first sandbox", time.Since(began), 0)
		contains(t, r.said(), "registry is down")

		time.Sleep(10 * time.Second)
		mend()
		time.Sleep(10 * time.Second)
		equal(t, "pulls, at 0, 1, 3, 7 and 15 s", len(r.takePulls()), 5)
		equal(t, "images", len(r.images()), 1)
	})
}

// configuredRuntime shows its configuration as containerd does.
type configuredRuntime struct {
	runtimeapi.RuntimeServiceClient
	config string
}

func (c configuredRuntime) Status(_ context.Context, request *runtimeapi.StatusRequest, _ ...grpc.CallOption) (*runtimeapi.StatusResponse, error) {
	if !request.GetVerbose() {
		return &runtimeapi.StatusResponse{}, nil
	}
	return &runtimeapi.StatusResponse{Info: map[string]string{"config": c.config}}, nil
}

func TestUnpinnedSandboxImageOfTheRuntimeStays(t *testing.T) {
	for config, want := range map[string][]string{
		`{"cni": {}, "sandboxImage": "` + tagOf("pause") + `"}`: {"named", "pause"},
		`{"sandboxImage": "` + tagOf("absent") + `"}`:           {"named"},
		`{"cni": {}}`: {"named"},
		"not JSON":    {"named"},
	} {
		withRig(t, Options{SandboxImage: tagOf("named")}, func(t *testing.T, r *rig) {
			r.service = configuredRuntime{r.service, config}
			for _, name := range []string{"named", "pause", "unused"} {
				r.addImage(name, 1)
			}
			_, err := r.ReclaimUnused(r.ctx)
			check.Must(t, err)
			equal(t, "images with the configuration "+config, r.images(), want)
		})
	}
}
