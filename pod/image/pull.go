package image

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

var errRemovedAtOnce = errors.New("the image was removed as soon as it was pulled")

// uninspectableError is a failure to look up an image that was pulled.
type uninspectableError struct{ cause error }

func (f uninspectableError) Error() string { return f.cause.Error() }

// pull tries each credential until one works, and returns the image with the time
// that its pull took. Its error is an [uninspectableError], or fit for users to read.
func (m *Manager) pull(ctx context.Context, r *request) (*runtimeapi.Image, time.Duration, error) {
	var failures []string
	for c := range m.keychain.credentials(ctx, r.pod, r.name.repository) {
		image, took, err := m.pullWith(ctx, r, c)
		if err == nil || ctx.Err() != nil || errors.Is(err, errGaveWay) {
			return image, took, err
		}
		if _, ok := errors.AsType[uninspectableError](err); ok {
			return nil, 0, err
		}
		if message := c.redact(status.Convert(err).Message()); !slices.Contains(failures, message) {
			failures = append(failures, message)
		}
	}
	return nil, 0, errors.New(strings.Join(failures, "; "))
}

// pullWith pulls with one credential, and keeps what that brings from other pods
// unless the credential is theirs too.
func (m *Manager) pullWith(ctx context.Context, r *request, c credential) (*runtimeapi.Image, time.Duration, error) {
	if c.owner.isNode() {
		// Any pod may use what this brings, so it needs no intent.
		return m.pullAndRecord(ctx, r, c)
	}
	intent, err := m.records.beginPull(ctx, r.name)
	if err != nil {
		return nil, 0, err
	}
	image, took, err := m.pullAndRecord(ctx, r, c)
	if err == nil {
		m.records.endPull(ctx, intent)
		return image, took, nil
	}
	m.endFailedPull(ctx, r, intent, err)
	return nil, 0, err
}

func (m *Manager) pullAndRecord(ctx context.Context, r *request, c credential) (*runtimeapi.Image, time.Duration, error) {
	pulled, err := m.puller.pull(ctx, r, c)
	if err != nil {
		return nil, 0, err
	}
	// The tag may have moved already, so only the pull's own answer names the image.
	image, err := m.lookUpAndHold(ctx, r, pulled.ref, anyImage)
	if err != nil {
		return nil, 0, uninspectableError{err}
	}
	if image == nil {
		return nil, 0, errRemovedAtOnce
	}
	m.records.addPull(ctx, newLocalImage(image), r.name, c.owner)
	return image, pulled.took, nil
}

// endFailedPull allows for a pull that brought its image all the same.
func (m *Manager) endFailedPull(ctx context.Context, r *request, intent *pullIntent, cause error) {
	if ctx.Err() != nil || !runtimeGaveUp(cause) {
		m.records.interruptPull(intent)
		return
	}
	image, err := m.lookUp(ctx, r, r.name.tagged)
	if err != nil {
		m.records.interruptPull(intent)
		return
	}
	if image != nil {
		m.records.addFailedPull(intent, newLocalImage(image))
	}
	m.records.endPull(ctx, intent)
}

// runtimeGaveUp reports whether an error is the runtime's last word on a pull. A
// pull has no deadline of ours, so one that has passed is the runtime's own.
func runtimeGaveUp(err error) bool {
	answer, ok := status.FromError(err)
	return ok && answer.Code() != codes.Unavailable && answer.Code() != codes.Canceled
}
