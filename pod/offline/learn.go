package offline

import (
	"bytes"
	"encoding/json"
	"io"
	"mime"
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	restwatch "k8s.io/client-go/rest/watch"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
)

// learnAnswer takes in the answer to all but a watch. It ignores what may be a proxy's.
func (c *Cache) learnAnswer(q query, code int, body []byte) {
	answer, kind, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil)
	if err != nil {
		return
	}
	if status, ok := answer.(*metav1.Status); ok && q.verb == verbGet && apicall.IsAbsent(apierrors.FromObject(status)) {
		c.learn(q.ref, nil)
	}
	if code >= http.StatusMultipleChoices || kind.Kind != q.answerKind() {
		return
	}
	switch answer := answer.(type) {
	case *authenticationv1.TokenRequest:
		c.learnToken(q, answer.Status)
	case metav1.Object:
		if object, ok := savedOf(q, answer.(runtime.Object)); ok {
			c.learn(object.ref, object.Object)
		}
	case metav1.ListInterface:
		c.learnList(q, answer)
	}
}

// savedOf reports false for an object that the query did not ask for.
func savedOf(q query, object runtime.Object) (savedObject, bool) {
	named, ok := object.(metav1.Object)
	if !ok || q.ref.Name != "" && q.ref.Name != named.GetName() {
		return savedObject{}, false
	}
	saved := savedObject{ref{q.ref.Resource, named.GetNamespace(), named.GetName()}, essenceOf(object)}
	return saved, saved.Object != nil
}

func (c *Cache) learnList(q query, list metav1.ListInterface) {
	objects, err := meta.ExtractList(list.(runtime.Object))
	if err != nil || list.GetResourceVersion() == "" {
		return
	}
	var items []savedObject
	for _, object := range objects {
		if item, ok := savedOf(q, object); ok {
			items = append(items, item)
		}
	}

	isLast := list.GetContinue() == ""
	switch {
	case q.ref.Name == "":
		c.learnPage(q, items, isLast)
	case len(items) > 0:
		c.learn(q.ref, items[0].Object)
	case isLast && !q.continues:
		c.learn(q.ref, nil)
	}
}

func (c *Cache) learnPage(q query, items []savedObject, isLast bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cluster.addPage(q.ref.Resource, items, !q.continues, isLast)
	if isLast {
		c.replayed.Delete(q.ref)
		c.touchAll()
	}
}

// learn takes in an object's essence, or nil if it does not exist.
func (c *Cache) learn(r ref, essence json.RawMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replayed.Delete(r)
	switch {
	case r.Resource.isListed():
		if c.cluster.set(r, essence) {
			background.Notify(c.listChanged)
		}
	case r.Resource == nodes:
		if r.Name == c.nodeName && essence != nil && !bytes.Equal(c.cluster.node, essence) {
			c.cluster.node = essence
			c.touchAll()
		}
	default:
		for e := range c.users[r] {
			c.learnFor(e, r, essence)
		}
	}
}

// learnFor gives an object to an entry that needs it. The caller holds the lock.
func (c *Cache) learnFor(e *entry, r ref, essence json.RawMessage) {
	old, known := e.objects[r]
	put(&e.objects, r, essence) // Entries then share one copy, where each file had its own.
	if known && bytes.Equal(old, essence) {
		return
	}
	if r.Resource == volumeClaims || r.Resource == persistentVolumes {
		c.updateNeeds(e)
	}
	c.touch(e)
}

// tapWatch has the cache learn from a watch's events as their client reads them.
func (c *Cache) tapWatch(q query, response *http.Response) {
	mediaType, parameters, err := mime.ParseMediaType(response.Header.Get("Content-Type"))
	if err != nil {
		return
	}
	negotiator := runtime.NewClientNegotiator(scheme.Codecs.WithoutConversion(), kinds[q.ref.Resource].GroupVersion())
	objects, envelopes, framer, err := negotiator.StreamDecoder(mediaType, parameters)
	if err != nil {
		return
	}
	t := &tap{ReadCloser: response.Body, cache: c, query: q}
	frames := framer.NewFrameReader(io.NopCloser(io.TeeReader(response.Body, &t.unread)))
	t.events = restwatch.NewDecoder(streaming.NewDecoder(frames, envelopes), objects)
	response.Body = t
}

// tap is the body of a watch.
type tap struct {
	io.ReadCloser
	cache *Cache
	query query
	// events copies to unread what it takes from the body. It is nil once it has failed, as
	// the client's own decoder is then about to.
	events watch.Decoder
	unread bytes.Buffer
}

func (t *tap) Read(p []byte) (int, error) {
	for t.unread.Len() == 0 && t.events != nil {
		t.learnEvent()
	}
	if t.unread.Len() > 0 {
		return t.unread.Read(p)
	}
	return t.ReadCloser.Read(p)
}

func (t *tap) learnEvent() {
	kind, object, err := t.events.Decode()
	if err != nil {
		t.events = nil
		return
	}
	saved, ok := savedOf(t.query, object)
	if !ok {
		return
	}
	switch kind {
	case watch.Added, watch.Modified:
		t.cache.learn(saved.ref, saved.Object)
	case watch.Deleted:
		t.cache.learn(saved.ref, nil)
	case watch.Bookmark, watch.Error:
	}
}
