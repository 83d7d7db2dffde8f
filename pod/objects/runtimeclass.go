package objects

import (
	"context"
	"errors"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	nodev1client "k8s.io/client-go/kubernetes/typed/node/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/nodeauth"
)

// runtimeClasses remembers each pod's handler. It holds no watch, so it costs
// nothing on a node whose pods name no class.
type runtimeClasses struct {
	client nodev1client.RuntimeClassesGetter

	mu       sync.Mutex
	handlers map[types.UID]string
}

// ConfigureSandbox sets the runtime handler. A pod whose class has never been read
// waits: the default handler might isolate it less than it asks.
func (c *Cache) ConfigureSandbox(ctx context.Context, args nodekit.SandboxArgs) error {
	last, known := c.classes.lastHandler(args.Pod.UID)
	if known {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, nodeauth.MaxLag)
		defer cancel()
	}
	switch handler, err := c.classes.readHandler(ctx, args.Pod); {
	case err != nil && !known:
		return &nodekit.WaitError{Reason: "FailedCreatePodSandBox", Err: fmt.Errorf("spec.runtimeClassName %q: %w", *args.Pod.Spec.RuntimeClassName, err)}
	case err != nil:
		args.Options.RuntimeHandler = last
	case handler != "":
		args.Options.RuntimeHandler = handler
	}
	return nil
}

// prepare reads the pod's class, for an adopted pod may not need it until much later.
func (r *runtimeClasses) prepare(ctx context.Context, pod *v1.Pod) {
	if _, known := r.lastHandler(pod.UID); !known {
		_, _ = r.readHandler(ctx, pod) // ConfigureSandbox reports the error, if it lasts.
	}
}

func (r *runtimeClasses) forget(pod types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.handlers, pod)
}

func (r *runtimeClasses) lastHandler(pod types.UID) (handler string, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	handler, known = r.handlers[pod]
	return handler, known
}

// readHandler asks the API server and remembers the answer. A pod that names no
// class has no handler.
func (r *runtimeClasses) readHandler(ctx context.Context, pod *v1.Pod) (string, error) {
	name := ptr.Deref(pod.Spec.RuntimeClassName, "")
	if name == "" {
		return "", nil
	}
	if r.client == nil {
		return "", errors.New("this node has no source of RuntimeClasses")
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	class, err := r.client.RuntimeClasses().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handlers[pod.UID] = class.Handler
	return class.Handler, nil
}
