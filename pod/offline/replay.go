package offline

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// replayedVersion is the resource version of a list from the disk. It is that of an empty
// etcd, so no server gives it, and every server's list is newer.
const replayedVersion = "1"

// mayAnswer reports whether an entry's objects may stand in for the API server's. Those of a pod
// that has gone may not: its claim may have been made anew for another. The caller holds the lock.
func (c *Cache) mayAnswer(e *entry) bool {
	if !e.recallable || e.isUnwanted() {
		return false
	}
	return e.snapshot != nil || !c.hasSynced()
}

// isCutOff reports whether a pod has only what an earlier agent saved: it is recalled, or the link
// has failed again since it was listed. The caller holds the lock.
func (c *Cache) isCutOff(e *entry) bool {
	return e.isRecalled() || c.mayAnswer(e) && c.link.hasFailedFor(c.opts.Patience)
}

// canReplay reports whether a query is for a pod that an earlier agent saved, and its answer
// is known. The Node never is: its writer would take that for the API server's word.
func (c *Cache) canReplay(q query) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entryThatAnswers(q) != nil
}

// entryThatAnswers returns the entry that has the answer to a query, or nil. The caller holds the lock.
func (c *Cache) entryThatAnswers(q query) *entry {
	if q.verb == verbToken {
		e := c.entries[q.pod]
		if e == nil || !c.mayAnswer(e) {
			return nil
		}
		if e.tokens[q.token].Token == "" || e.renewed[q.token] {
			return nil
		}
		return e
	}
	if q.ref.Name != "" {
		return c.newestWith(q.ref)
	}
	if q.continues || !c.cluster.listed.Has(q.ref.Resource) {
		return nil
	}
	for _, e := range c.entries {
		if c.mayAnswer(e) {
			return e
		}
	}
	return nil
}

// newestWith returns the entry with the latest copy of an object, or nil. Copies differ only if
// a power cut came between two files. The caller holds the lock.
func (c *Cache) newestWith(r ref) (newest *entry) {
	for e := range c.users[r] {
		if _, has := e.objects[r]; !has || !c.mayAnswer(e) {
			continue
		}
		if newest == nil || e.savedAt.After(newest.savedAt) {
			newest = e
		}
	}
	return newest
}

// replay returns the saved answer to a query, or nil.
func (c *Cache) replay(request *http.Request, q query) *http.Response {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entryThatAnswers(q)
	if e == nil {
		return nil
	}
	object := e.objects[q.ref]
	switch {
	case q.verb == verbToken:
		return respond(request, http.StatusCreated, e.tokens[q.token].answer())
	case q.verb == verbGet && object == nil:
		missing := schema.GroupResource{Group: kinds[q.ref.Resource].Group, Resource: string(q.ref.Resource)}
		return respond(request, http.StatusNotFound, statusOf(apierrors.NewNotFound(missing, q.ref.Name)))
	case q.verb == verbGet:
		return respond(request, http.StatusOK, object)
	}

	list := savedList{ListMeta: metav1.ListMeta{ResourceVersion: replayedVersion}}
	list.APIVersion, list.Kind = kinds[q.ref.Resource].GroupVersion().String(), q.answerKind()
	if q.ref.Name == "" {
		list.Items = c.cluster.all(q.ref.Resource)
	} else if object != nil {
		list.Items = []json.RawMessage{object}
	}
	if c.syncedAt.IsZero() {
		c.replayed.Insert(q.ref)
	}
	return respond(request, http.StatusOK, list)
}

type savedList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []json.RawMessage `json:"items"`
}

// replayWatch answers the watch that follows a saved list. It is silent until the API server
// is back, and then has its client list again.
func (c *Cache) replayWatch(request *http.Request) *http.Response {
	expired, _ := json.Marshal(statusOf(apierrors.NewResourceExpired("the list was from the node's disk"))) // API types always encode.
	response := respond(request, http.StatusOK, metav1.WatchEvent{Type: string(watch.Error), Object: runtime.RawExtension{Raw: expired}})
	ctx, cancel := context.WithCancel(request.Context())
	response.Body = heldBody{response.Body, c.synced, ctx, cancel}
	return response
}

// heldBody can be read once until is closed.
type heldBody struct {
	content io.Reader
	until   <-chan struct{}
	ctx     context.Context
	cancel  context.CancelFunc
}

func (b heldBody) Read(p []byte) (int, error) {
	select {
	case <-b.until:
		return b.content.Read(p)
	case <-b.ctx.Done():
		return 0, io.EOF
	}
}

func (b heldBody) Close() error {
	b.cancel()
	return nil
}

func statusOf(err *apierrors.StatusError) metav1.Status {
	status := err.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	return status
}

func respond[T any](request *http.Request, code int, answer T) *http.Response {
	body, _ := json.Marshal(answer) // API types always encode.
	return &http.Response{
		Request:    request,
		StatusCode: code,
		Header:     http.Header{"Content-Type": {runtime.ContentTypeJSON}},
		Body:       io.NopCloser(bytes.NewReader(body)),
	}
}
