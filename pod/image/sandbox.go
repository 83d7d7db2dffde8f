package image

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/go-logr/logr"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

// sandboxImageWait is how long after New the first sandboxes wait for their image.
const sandboxImageWait = 10 * time.Second

type sandboxImage struct {
	name name
	// tried is closed after the first attempt to get the image, whatever came of it.
	tried     chan struct{}
	closeOnce sync.Once
	waitUntil time.Time
}

// ConfigureSandbox implements [nodekit.SandboxConfigurer]. It changes nothing, but
// gives Run a short while after start-up to pull [Options.SandboxImage]. It doesn't
// fail for want of that image, for the runtime may use another after all.
func (m *Manager) ConfigureSandbox(ctx context.Context, _ nodekit.SandboxArgs) error {
	if m.sandbox == nil {
		return nil
	}
	select {
	case <-m.sandbox.tried:
	case <-time.After(time.Until(m.sandbox.waitUntil)):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// keepSandboxImage pulls the sandbox image whenever it finds it missing.
func (m *Manager) keepSandboxImage(ctx context.Context) {
	retries := backoff.Policy{Initial: time.Second, Max: pullBackOff.Max}
	for retry := retries.Initial; ; {
		err := m.ensureSandboxImage(ctx)
		m.sandbox.closeOnce.Do(func() { close(m.sandbox.tried) })
		pause := pullBackOff.Max
		if err == nil {
			retry = retries.Initial
		} else if ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Failed to pull the sandbox image", "image", m.opts.SandboxImage)
			pause = retry
			retry = retries.Next(retry)
		}
		if background.Sleep(ctx, pause) != nil {
			return
		}
	}
}

// ensureSandboxImage verifies no credentials: the runtime would use the image anyway.
func (m *Manager) ensureSandboxImage(ctx context.Context) error {
	r := &request{name: m.sandbox.name}
	if image, err := m.lookUp(ctx, r, r.name.tagged); err != nil || image != nil {
		return err
	}
	_, _, err := m.pull(ctx, r)
	return err
}

// sandboxImages returns the IDs of [Options.SandboxImage] and of the image that the
// runtime is configured with, which containerd 1.6.20 does not pin.
func (m *Manager) sandboxImages(ctx context.Context) (map[string]bool, error) {
	status, err := m.service.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return nil, err
	}
	var config struct {
		SandboxImage string `json:"sandboxImage"`
	}
	// CRI leaves the form of this to the runtime, so another is no error.
	_ = json.Unmarshal([]byte(status.GetInfo()["config"]), &config)

	ids := map[string]bool{}
	for _, image := range []string{m.opts.SandboxImage, config.SandboxImage} {
		name, err := parseName(image)
		if err != nil {
			continue // There is none.
		}
		found, err := m.lookUp(ctx, &request{name: name}, name.tagged)
		if err != nil {
			return nil, err
		}
		ids[found.GetId()] = true
	}
	return ids, nil
}
