package sim

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/kubernetes/scheme"
)

// apiServer answers a node's requests from storage. It has one namespace and one node.
type apiServer struct {
	*storage
	// now is the true time, by which tokens expire.
	now func() time.Time
}

var (
	route = regexp.MustCompile(`^/(?:api|apis/[^/]+)/v1/(?:namespaces/[^/]+/)?([a-z]+)(?:/([^/]+))?`)
	kinds = map[string]schema.GroupVersionKind{
		"pods":           {Version: "v1", Kind: "Pod"},
		"nodes":          {Version: "v1", Kind: "Node"},
		"events":         {Version: "v1", Kind: "Event"},
		"services":       {Version: "v1", Kind: "Service"},
		"configmaps":     {Version: "v1", Kind: "ConfigMap"},
		"leases":         {Group: "coordination.k8s.io", Version: "v1", Kind: "Lease"},
		"resourceslices": {Group: "resource.k8s.io", Version: "v1", Kind: "ResourceSlice"},

		"secrets":                {Version: "v1", Kind: "Secret"},
		"persistentvolumes":      {Version: "v1", Kind: "PersistentVolume"},
		"persistentvolumeclaims": {Version: "v1", Kind: "PersistentVolumeClaim"},
		"csinodes":               {Group: "storage.k8s.io", Version: "v1", Kind: "CSINode"},
		"csidrivers":             {Group: "storage.k8s.io", Version: "v1", Kind: "CSIDriver"},
		"volumeattachments":      {Group: "storage.k8s.io", Version: "v1", Kind: "VolumeAttachment"},

		"serviceaccounts": {Group: "authentication.k8s.io", Version: "v1", Kind: "TokenRequest"},
	}
)

func respond(code int, contentType string, body io.ReadCloser) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {contentType}}, Body: body}
}

func respondJSON[T any](code int, value T) *http.Response {
	return respond(code, runtime.ContentTypeJSON, io.NopCloser(bytes.NewReader(must(json.Marshal(value)))))
}

func respondError(err *apierrors.StatusError) *http.Response {
	status := err.ErrStatus
	status.APIVersion, status.Kind = "v1", "Status"
	return respondJSON(int(status.Code), status)
}

func withKind(resource string, o object) object {
	o = clone(o)
	o.GetObjectKind().SetGroupVersionKind(kinds[resource])
	return o
}

func keyOf(request *http.Request) key {
	match := route.FindStringSubmatch(request.URL.Path)
	return key{match[1], match[2]}
}

// serve ends a watch when ctx does.
func (s *apiServer) serve(ctx context.Context, request *http.Request, body []byte) *http.Response {
	k, query := keyOf(request), request.URL.Query()
	if request.Method == http.MethodGet && k.name == "" {
		name, _ := strings.CutPrefix(regexp.MustCompile(`metadata.name=.*`).FindString(query.Get("fieldSelector")), "metadata.name=")
		if query.Has("watch") {
			lifetime, _ := strconv.Atoi(query.Get("timeoutSeconds"))
			return s.watch(ctx, key{k.resource, name}, must(strconv.Atoi(query.Get("resourceVersion"))), time.Duration(lifetime)*time.Second)
		}
		return s.listResponse(k.resource, name)
	}
	answer, err := s.change(request.Method, k, body)
	if failure, failed := errors.AsType[*apierrors.StatusError](err); failed {
		return respondError(failure)
	}
	return respondJSON(http.StatusOK, withKind(k.resource, answer))
}

func (s *apiServer) listResponse(resource, name string) *http.Response {
	list := struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        metav1.ListMeta `json:"metadata"`
		Items           []object        `json:"items"`
	}{}
	var revision int
	list.Items, revision = s.list(resource, name)
	list.APIVersion, list.Kind = kinds[resource].GroupVersion().String(), kinds[resource].Kind+"List"
	list.Metadata.ResourceVersion = strconv.Itoa(revision)
	return respondJSON(http.StatusOK, list)
}

func (s *apiServer) watch(ctx context.Context, selected key, revision int, lifetime time.Duration) *http.Response {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(io.ErrUnexpectedEOF) })
	_, _, restored := s.since(revision)
	go func() {
		defer writer.Close()
		var expired <-chan time.Time
		if lifetime > 0 {
			expired = time.After(lifetime)
		}
		for {
			changes, changed, current := s.since(revision)
			if current != restored {
				return
			}
			for _, c := range changes {
				revision = c.revision
				if c.key.matches(selected.resource, selected.name) {
					fmt.Fprintf(writer, `{"type": %q, "object": %s}`, c.kind, must(json.Marshal(withKind(c.key.resource, c.object))))
				}
			}
			select {
			case <-changed:
			case <-restored:
			case <-expired:
				return
			case <-ctx.Done():
				return
			}
		}
	}()
	return respond(http.StatusOK, runtime.ContentTypeJSON, reader)
}

// change serves every request for one object.
func (s *apiServer) change(method string, k key, body []byte) (object, error) {
	if k.resource == "events" {
		return &v1.Event{}, nil
	}
	var sent runtime.Object
	if method == http.MethodPost || method == http.MethodPut {
		sent = must(runtime.Decode(scheme.Codecs.UniversalDeserializer(), body))
	}
	if token, ok := sent.(*authenticationv1.TokenRequest); ok {
		expires := s.now().Add(time.Duration(*token.Spec.ExpirationSeconds) * time.Second)
		token.Status.Token = confidential + expires.Format(time.RFC3339)
		return token, nil
	}
	if sent != nil {
		k.name = sent.(object).GetName()
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	old, resource := s.objects[k], schema.GroupResource{Resource: k.resource}
	switch {
	case method == http.MethodPost && old != nil:
		return nil, apierrors.NewAlreadyExists(resource, k.name)
	case method == http.MethodPost:
		sent.(object).SetUID(uuid.NewUUID())
		s.put(k, sent.(object))
		return sent.(object), nil
	case old == nil:
		return nil, apierrors.NewNotFound(resource, k.name)
	case method == http.MethodGet:
		return old, nil
	case method == http.MethodDelete:
		s.put(k, nil)
		return old, nil
	case method == http.MethodPatch:
		sent = patched(k.resource, old, body)
	}
	next := sent.(object)
	next.GetObjectKind().SetGroupVersionKind(old.GetObjectKind().GroupVersionKind())
	switch {
	case next.GetResourceVersion() != old.GetResourceVersion():
		return nil, apierrors.NewConflict(resource, k.name, errors.New("it has been modified"))
	case next.GetUID() != old.GetUID():
		return nil, apierrors.NewInvalid(schema.GroupKind{}, k.name, field.ErrorList{field.Invalid(field.NewPath("metadata", "uid"), "", "immutable")})
	case equality.Semantic.DeepEqual(next, old):
		return old, nil
	}
	s.put(k, next)
	return next, nil
}

func patched(resource string, old object, patch []byte) runtime.Object {
	next, text := must(scheme.Scheme.New(kinds[resource])), must(json.Marshal(old))
	if resource == "pods" {
		text = must(strategicpatch.StrategicMergePatch(text, patch, next))
	} else {
		text = must(jsonpatch.MergePatch(text, patch))
	}
	return must(next, json.Unmarshal(text, next))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
