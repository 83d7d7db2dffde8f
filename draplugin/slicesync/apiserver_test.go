package slicesync

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/watch"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
)

// apiServer holds ResourceSlices and a Node. Like a real one, it refuses an attribute
// with no value, dates taints, and drops the fields of a feature that is off.
type apiServer struct {
	resourceclient.ResourceSliceInterface

	mu       sync.Mutex
	down     bool
	listErr  error
	nodeUID  types.UID
	version  int
	slices   map[string]*resourcev1.ResourceSlice
	watchers map[*watch.RaceFreeFakeWatcher]metav1.ListOptions
	requests map[string]int // by verb
}

func newAPIServer() *apiServer {
	return &apiServer{
		nodeUID: "first", slices: map[string]*resourcev1.ResourceSlice{},
		watchers: map[*watch.RaceFreeFakeWatcher]metav1.ListOptions{}, requests: map[string]int{},
	}
}

func (s *apiServer) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *apiServer) serve(ctx context.Context, verb string, handle func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down || ctx.Err() != nil {
		return errors.New("no answer")
	}
	s.requests[verb]++
	return handle()
}

func selects(opts metav1.ListOptions, slice *resourcev1.ResourceSlice) bool {
	return fields.ParseSelectorOrDie(opts.FieldSelector).Matches(fields.Set{"spec.nodeName": *slice.Spec.NodeName, "spec.driver": slice.Spec.Driver})
}

func (s *apiServer) commit(kind watch.EventType, slice *resourcev1.ResourceSlice) {
	s.version++
	slice.ResourceVersion = strconv.Itoa(s.version)
	s.slices[slice.Name] = slice.DeepCopy()
	if kind == watch.Deleted {
		delete(s.slices, slice.Name)
	}
	for w, opts := range s.watchers {
		if selects(opts, slice) {
			w.Action(kind, slice.DeepCopy())
		}
	}
}

func admit(slice *resourcev1.ResourceSlice) error {
	for i := range slice.Spec.Devices {
		d := &slice.Spec.Devices[i]
		d.BindsToNode = nil
		for j := range d.Taints {
			if d.Taints[j].TimeAdded == nil {
				d.Taints[j].TimeAdded = &metav1.Time{Time: time.Now().Truncate(time.Second)}
			}
		}
		for name, value := range d.Attributes {
			if value.Size() == 0 {
				at := field.NewPath("spec", "devices").Index(i).Child("attributes").Key(string(name))
				return apierrors.NewInvalid(schema.GroupKind{}, slice.Name, field.ErrorList{field.Required(at, "")})
			}
		}
	}
	return nil
}

func (s *apiServer) Create(ctx context.Context, slice *resourcev1.ResourceSlice, opts metav1.CreateOptions) (*resourcev1.ResourceSlice, error) {
	slice = slice.DeepCopy()
	if len(opts.DryRun) > 0 {
		return slice, s.serve(ctx, "dry run", func() error { return admit(slice) })
	}
	return slice, s.serve(ctx, "create", func() error {
		slice.Name = fmt.Sprint(slice.GenerateName, s.version)
		err := admit(slice)
		if err == nil {
			s.commit(watch.Added, slice)
		}
		return err
	})
}

func (s *apiServer) Update(ctx context.Context, slice *resourcev1.ResourceSlice, _ metav1.UpdateOptions) (*resourcev1.ResourceSlice, error) {
	slice = slice.DeepCopy()
	return slice, s.serve(ctx, "update", func() error {
		if s.slices[slice.Name] == nil {
			return apierrors.NewNotFound(schema.GroupResource{}, slice.Name)
		}
		err := admit(slice)
		if err == nil {
			s.commit(watch.Modified, slice)
		}
		return err
	})
}

func (s *apiServer) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	return s.serve(ctx, "delete", func() error {
		if s.slices[name] == nil {
			return apierrors.NewNotFound(schema.GroupResource{}, name)
		}
		s.commit(watch.Deleted, s.slices[name])
		return nil
	})
}

func (s *apiServer) DeleteCollection(ctx context.Context, _ metav1.DeleteOptions, opts metav1.ListOptions) error {
	return s.serve(ctx, "delete collection", func() error {
		for _, slice := range s.selected(opts) {
			s.commit(watch.Deleted, &slice)
		}
		return nil
	})
}

func (s *apiServer) selected(opts metav1.ListOptions) (found []resourcev1.ResourceSlice) {
	for _, name := range slices.Sorted(maps.Keys(s.slices)) {
		if selects(opts, s.slices[name]) {
			found = append(found, *s.slices[name].DeepCopy())
		}
	}
	return found
}

func (s *apiServer) List(ctx context.Context, opts metav1.ListOptions) (*resourcev1.ResourceSliceList, error) {
	list := &resourcev1.ResourceSliceList{}
	return list, s.serve(ctx, "list", func() error {
		list.Items, list.ResourceVersion = s.selected(opts), strconv.Itoa(s.version)
		return s.listErr
	})
}

func (s *apiServer) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	w := watch.NewRaceFreeFake()
	return w, s.serve(ctx, "watch", func() error {
		s.watchers[w] = opts
		return nil
	})
}

// nodeGetter is the server's NodeGetter.
type nodeGetter struct{ server *apiServer }

func (g nodeGetter) Get(_ context.Context, name string, _ metav1.GetOptions) (*v1.Node, error) {
	g.server.mu.Lock()
	defer g.server.mu.Unlock()
	if g.server.nodeUID == "" {
		return nil, apierrors.NewNotFound(schema.GroupResource{}, name)
	}
	return &v1.Node{ObjectMeta: metav1.ObjectMeta{UID: g.server.nodeUID}}, nil
}
