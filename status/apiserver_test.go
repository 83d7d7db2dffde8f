package status_test

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/validation/field"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// apiServer holds the pods of one namespace, and patches them with the real
// server's code. Any request but a patch or a deletion panics.
type apiServer struct {
	corev1.PodInterface

	mu      sync.Mutex
	pods    map[string]*v1.Pod
	version int
	// versions has every state of every pod, as a watch would deliver them.
	versions         []*v1.Pod
	patches, deletes int
	faults
}

type faults struct {
	// before may delay or fail a request, and after may lose a patch's answer.
	before func(ctx context.Context, name string) error
	after  func() error
	// admit may edit a patched pod before it is stored.
	admit func(*v1.Pod)
}

func newAPIServer() *apiServer { return &apiServer{pods: map[string]*v1.Pod{}} }

func (s *apiServer) Pods(string) corev1.PodInterface { return s }

func (s *apiServer) inject(f faults) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = f
}

func (s *apiServer) put(pod *v1.Pod) *v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.store(pod.DeepCopy())
}

func (s *apiServer) store(pod *v1.Pod) *v1.Pod {
	s.version++
	pod.ResourceVersion = strconv.Itoa(s.version)
	s.pods[pod.Name], s.versions = pod, append(s.versions, pod)
	return pod
}

func (s *apiServer) get(name string) *v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pods[name]
}

func (s *apiServer) history() []*v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.versions
}

func (s *apiServer) requests() (patches, deletes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.patches, s.deletes
}

func (s *apiServer) arrive(ctx context.Context, name string, counter *int) error {
	s.mu.Lock()
	*counter++
	before := s.before
	s.mu.Unlock()
	if before != nil {
		return before(ctx, name)
	}
	return nil
}

func (s *apiServer) Patch(ctx context.Context, name string, patchType types.PatchType, patch []byte, _ metav1.PatchOptions, subresources ...string) (*v1.Pod, error) {
	if err := s.arrive(ctx, name, &s.patches); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.pods[name]
	if old == nil {
		return nil, apierrors.NewNotFound(v1.Resource("pods"), name)
	}
	if patchType != types.StrategicMergePatchType || len(subresources) != 1 || subresources[0] != "status" {
		return nil, apierrors.NewBadRequest("not a strategic merge patch of the status")
	}
	original, encodeErr := json.Marshal(old)
	merged, mergeErr := strategicpatch.StrategicMergePatch(original, patch, old)
	pod := &v1.Pod{}
	if err := errors.Join(encodeErr, mergeErr, json.Unmarshal(merged, pod)); err != nil {
		panic(err)
	}
	if pod.UID != old.UID {
		return nil, invalid(field.NewPath("metadata", "uid"))
	}
	if s.admit != nil {
		s.admit(pod)
	}
	s.store(pod)
	if s.after != nil {
		return nil, s.after()
	}
	return pod, nil
}

func (s *apiServer) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	if err := s.arrive(ctx, name, &s.deletes); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch pod := s.pods[name]; {
	case pod == nil:
		return apierrors.NewNotFound(v1.Resource("pods"), name)
	case options.Preconditions != nil && *options.Preconditions.UID != pod.UID:
		return apierrors.NewConflict(v1.Resource("pods"), name, errors.New("precondition failed"))
	case options.GracePeriodSeconds != nil && *options.GracePeriodSeconds == 0 && len(pod.Finalizers) == 0:
		delete(s.pods, name)
	}
	return nil
}

func invalid(path *field.Path) error {
	return apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, "pod", field.ErrorList{field.Forbidden(path, "not allowed")})
}

func failWith(err error) faults {
	return faults{before: func(context.Context, string) error { return err }}
}

// stallUntil holds every request until the channel is closed.
func stallUntil(resume <-chan struct{}) faults {
	return faults{before: func(ctx context.Context, _ string) error {
		select {
		case <-resume:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}}
}
