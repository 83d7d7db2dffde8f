package criclient_test

import (
	"context"
	"errors"
	"math"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

func TestNewRefusesBadInput(t *testing.T) {
	for _, endpoint := range []string{"", "unix://", "unix://relative.sock", "containerd.sock", "tcp://localhost", "tcp://localhost:", "http://localhost:80"} {
		if _, err := criclient.New(endpoint, criclient.Options{}); err == nil || !strings.Contains(err.Error(), `runtime endpoint "`+endpoint+`"`) {
			t.Errorf("New(%q): got %v, want an error that names the endpoint", endpoint, err)
		}
	}
	if _, err := criclient.New(critest.Endpoint, criclient.Options{ImageEndpoint: "images"}); err == nil || !strings.Contains(err.Error(), `image endpoint "images"`) {
		t.Errorf("got %v, want an error that names the image endpoint", err)
	}
	if _, err := criclient.New(critest.Endpoint, criclient.Options{RequestTimeout: -time.Second}); err == nil {
		t.Error("a negative timeout was accepted")
	}
}

func listen(t *testing.T, n *node, network, address string) string {
	t.Helper()
	endpoint, err := n.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	return endpoint
}

func connect(t *testing.T, endpoint string, opts criclient.Options) *node {
	t.Helper()
	client, err := criclient.New(endpoint, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return &node{client: client}
}

func TestSockets(t *testing.T) {
	n := newNode(critest.Options{})
	defer n.Close()
	sandbox := n.sandbox("a", ready, nil)
	path := filepath.Join(t.TempDir(), "a b%2f?#.sock")
	endpoints := []string{listen(t, n, "unix", path), path, listen(t, n, "tcp", "127.0.0.1:0")}
	n.Down()
	n.Up()
	for _, endpoint := range endpoints {
		connect(t, endpoint, criclient.Options{}).sandboxes(t.Context(), nil).wantWhole(t, sandbox)
	}
}

func TestSeparateImageEndpoint(t *testing.T) {
	runtime, images := newNode(critest.Options{}), newNode(critest.Options{})
	defer runtime.Close()
	defer images.Close()
	sandbox := runtime.sandbox("a", ready, nil)
	n := connect(t, listen(t, runtime, "tcp", "127.0.0.1:0"), criclient.Options{ImageEndpoint: listen(t, images, "tcp", "127.0.0.1:0")})

	pulled, err := n.client.ImageService().PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: "busybox"}})
	if err != nil {
		t.Fatal(err)
	}
	n.images(t.Context()).wantWhole(t, pulled.GetImageRef())
	n.sandboxes(t.Context(), nil).wantWhole(t, sandbox)
	wantCalls(t, runtime, 1)
	wantCalls(t, images, 2)

	for range 2 {
		if err := n.client.Close(); err != nil {
			t.Fatal(err)
		}
	}
	wantCode(t, n.images(t.Context()).err, codes.Canceled)
	wantCode(t, n.sandboxes(t.Context(), nil).err, codes.Canceled)
}

type call func(context.Context, *criclient.Client) error

func runtimeCall[Request, Response any](method func(runtimeapi.RuntimeServiceClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request) call {
	return func(ctx context.Context, client *criclient.Client) error {
		_, err := method(client.RuntimeService(), ctx, request)
		return err
	}
}

func TestDeadlines(t *testing.T) {
	type service = runtimeapi.RuntimeServiceClient
	const request, caller = 2 * time.Minute, 24 * time.Hour
	for name, test := range map[string]struct {
		call call
		want time.Duration
	}{
		"ordinary":             {runtimeCall(service.ContainerStatus, &runtimeapi.ContainerStatusRequest{}), request},
		"sandbox":              {runtimeCall(service.RunPodSandbox, &runtimeapi.RunPodSandboxRequest{}), 2 * request},
		"stop":                 {runtimeCall(service.StopContainer, &runtimeapi.StopContainerRequest{Timeout: 3600}), time.Hour + request},
		"stop, negative grace": {runtimeCall(service.StopContainer, &runtimeapi.StopContainerRequest{Timeout: -3600}), request},
		"stop, endless grace":  {runtimeCall(service.StopContainer, &runtimeapi.StopContainerRequest{Timeout: math.MaxInt64}), caller},
		"checkpoint":           {runtimeCall(service.CheckpointContainer, &runtimeapi.CheckpointContainerRequest{Timeout: 600}), 10*time.Minute + request},
		"exec":                 {runtimeCall(service.ExecSync, &runtimeapi.ExecSyncRequest{Timeout: 5}), 5*time.Second + request},
		"exec, no timeout":     {runtimeCall(service.ExecSync, &runtimeapi.ExecSyncRequest{}), caller},
		"pull": {func(ctx context.Context, c *criclient.Client) error {
			_, err := c.ImageService().PullImage(ctx, &runtimeapi.PullImageRequest{})
			return err
		}, caller},
		"list": {func(ctx context.Context, c *criclient.Client) error { return (&node{client: c}).images(ctx).err }, request},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
				critest.Before(n.Runtime, hang)
				ctx, cancel := context.WithTimeout(t.Context(), caller)
				defer cancel()
				start := time.Now()
				wantCode(t, test.call(ctx, n.client), codes.DeadlineExceeded)
				if got := time.Since(start); got != test.want {
					t.Errorf("gave up after %v, want %v", got, test.want)
				}
			})
		})
	}
}

func TestListTimeoutCountsOnlyWaiting(t *testing.T) {
	inBubble(t, critest.Options{BatchSize: 1}, func(t *testing.T, n *node) {
		n.pods(10, 1, running, nil)
		impatient := connect(t, critest.Endpoint, criclient.Options{Dial: n.Dial, RequestTimeout: 10 * time.Second})
		for _, err := range impatient.client.Containers(t.Context(), nil) {
			if err != nil {
				t.Fatalf("a slow reader got %v", err)
			}
			time.Sleep(time.Minute)
		}

		critest.After(n.Runtime, func(context.Context, *runtimeapi.StreamContainersRequest) error {
			time.Sleep(3 * time.Second)
			return nil
		})
		got := impatient.containers(t.Context(), nil)
		wantCode(t, got.err, codes.DeadlineExceeded)
		if len(got.ids) != 4 {
			t.Errorf("a slow runtime sent %d items in time, want 4", len(got.ids))
		}
	})
}

func TestReconnectsPromptlyAfterLongOutage(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		n.containers(t.Context(), nil).wantWhole(t)
		for range 5 {
			n.Down()
			for range 10 {
				wantCode(t, n.containers(t.Context(), nil).err, codes.Unavailable)
				time.Sleep(time.Minute)
			}
			n.Up()
			time.Sleep(601 * time.Millisecond)
			n.containers(t.Context(), nil).wantWhole(t)
		}
	})
}

func TestCgroupDriverWrapsTheContextsError(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := n.client.CgroupDriver(ctx, criclient.Systemd); !errors.Is(err, context.Canceled) {
			t.Errorf("the error is %v", err)
		}
	})
}

func TestCgroupDriver(t *testing.T) {
	reports := func(driver runtimeapi.CgroupDriver) critest.Options {
		return critest.Options{RuntimeConfig: &runtimeapi.RuntimeConfigResponse{Linux: &runtimeapi.LinuxRuntimeConfiguration{CgroupDriver: driver}}}
	}
	for name, test := range map[string]struct {
		opts             critest.Options
		fault            codes.Code
		configured, want criclient.CgroupDriver // no driver means an error
		hint             bool
	}{
		"systemd overrides":       {opts: reports(runtimeapi.CgroupDriver_SYSTEMD), configured: criclient.Cgroupfs, want: criclient.Systemd},
		"cgroupfs overrides":      {opts: reports(runtimeapi.CgroupDriver_CGROUPFS), configured: criclient.Systemd, want: criclient.Cgroupfs},
		"unimplemented":           {opts: critest.Options{Legacy: true}, configured: criclient.Systemd, want: criclient.Systemd, hint: true},
		"silence is not systemd":  {opts: critest.Options{RuntimeConfig: &runtimeapi.RuntimeConfigResponse{}}, configured: criclient.Cgroupfs, want: criclient.Cgroupfs, hint: true},
		"unknown driver":          {opts: reports(7), configured: criclient.Cgroupfs},
		"other error":             {fault: codes.Unavailable, configured: criclient.Cgroupfs},
		"nothing to fall back on": {opts: critest.Options{Legacy: true}, configured: "Systemd"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, test.opts, func(t *testing.T, n *node) {
				critest.Before(n.Runtime, always[*runtimeapi.RuntimeConfigRequest](test.fault))
				var logged string
				ctx := logr.NewContext(t.Context(), funcr.New(func(_, line string) { logged += line }, funcr.Options{}))
				got, err := n.client.CgroupDriver(ctx, test.configured)
				if got != test.want || (err != nil) != (test.want == "") {
					t.Errorf("got %q, %v; want %q", got, err, test.want)
				}
				if strings.Contains(logged, "upgrade") != test.hint {
					t.Errorf("logged %q; want a hint: %v", logged, test.hint)
				}
			})
		})
	}
}

func TestWaitUntilUp(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		n.Down()
		start := time.Now()
		time.AfterFunc(time.Hour, n.Up)
		if err := n.client.WaitUntilUp(t.Context()); err != nil || time.Since(start).Round(time.Minute) != time.Hour {
			t.Errorf("got %v after %s", err, time.Since(start))
		}
		time.AfterFunc(time.Second, critest.Before(n.Runtime, always[*runtimeapi.VersionRequest](codes.Unknown)))
		if err := n.client.WaitUntilUp(t.Context()); err != nil {
			t.Errorf("a containerd 1.6 that is still initializing gives %v", err)
		}
		critest.Before(n.Runtime, always[*runtimeapi.VersionRequest](codes.Unimplemented))
		if err := n.client.WaitUntilUp(t.Context()); status.Code(err) != codes.Unimplemented {
			t.Errorf("a server without CRI gives %v", err)
		}
	})
}
