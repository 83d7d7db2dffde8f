package apiclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// answerTimeout outlasts the minute after which the API server gives up by itself.
const answerTimeout = 65 * time.Second

var (
	errUnanswered  = errors.New("the request was never answered")
	errNotAnObject = errors.New("the answer is not the object that was asked for, and may be a proxy's")

	// objectPath matches the requests for objects that the node's own parts make.
	objectPath = regexp.MustCompile(`/(api|apis/(authentication|authorization|coordination|node|resource|storage)\.k8s\.io)/v1/` +
		`(namespaces/[^/]+/)?[a-z]+(/[^/]+(/status|/token)?)?$`)
)

// checkedTransport fails the requests that a proxy has swallowed, or answered with a
// success of its own.
type checkedTransport struct{ next http.RoundTripper }

func (t checkedTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t checkedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if !objectPath.MatchString(request.URL.Path) {
		return t.next.RoundTrip(request)
	}
	ctx, cancel := context.WithCancelCause(request.Context())
	overdue := time.AfterFunc(answerTimeout, func() { cancel(errUnanswered) })
	finish := func() {
		overdue.Stop()
		cancel(nil)
	}
	response, err := t.next.RoundTrip(request.WithContext(ctx))
	if err != nil {
		finish()
		return nil, err
	}
	response.Body = finishingBody{response.Body, finish}
	if request.URL.Query().Has("watch") {
		overdue.Stop()
		return response, nil
	}
	if err := checkObject(request.Method, response); err != nil {
		return nil, err
	}
	return response, nil
}

type finishingBody struct {
	io.ReadCloser
	finish func()
}

func (b finishingBody) Close() error {
	defer b.finish()
	return b.ReadCloser.Close()
}

// checkObject fails a success whose text is no API object. client-go would decode {} as
// an empty list, and the node would stop every pod. Protobuf fails by itself, and
// YAML is never asked for.
func checkObject(method string, response *http.Response) error {
	contentType := strings.ToLower(response.Header.Get("Content-Type"))
	isText := strings.Contains(contentType, "json") || strings.Contains(contentType, "yaml")
	if !isText || response.StatusCode >= http.StatusMultipleChoices {
		return nil
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return err
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	var object struct {
		Kind     string          `json:"kind"`
		Metadata metav1.ListMeta `json:"metadata"`
	}
	switch err := json.Unmarshal(body, &object); {
	case err != nil, object.Kind == "":
		return errNotAnObject
	case method == http.MethodDelete: // It may be answered with a Status.
		return nil
	case object.Kind == "Status":
		return errNotAnObject
	case method != http.MethodPost && object.Metadata.ResourceVersion == "": // Reviews and tokens are not stored.
		return errNotAnObject
	default:
		return nil
	}
}
