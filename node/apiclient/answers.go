package apiclient

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
)

// kindWithin is how far into its JSON an object names its kind or version.
const kindWithin = 512

var errNotAnObject = errors.New("the answer is no Kubernetes object, and may be a proxy's")

// objectsOnly fails a success whose JSON is no API object. client-go would decode {} as
// an empty list, and the node would stop every pod.
type objectsOnly struct{ next http.RoundTripper }

func (o objectsOnly) WrappedRoundTripper() http.RoundTripper { return o.next }

func (o objectsOnly) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := o.next.RoundTrip(request)
	if err != nil || response.StatusCode >= http.StatusMultipleChoices || !asksForObject(request) {
		return response, err
	}
	// With no type, client-go goes by what it asked for, and protobuf fails by itself.
	if !strings.HasPrefix(response.Header.Get("Content-Type"), "application/json") {
		return response, nil
	}
	body := bufio.NewReaderSize(response.Body, kindWithin)
	start, _ := body.Peek(kindWithin) // The reader of the body gets any error again.
	if !bytes.Contains(start, []byte(`"kind"`)) && !bytes.Contains(start, []byte(`"apiVersion"`)) {
		return nil, errors.Join(errNotAnObject, response.Body.Close())
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{body, response.Body}
	return response, nil
}

// asksForObject reports whether a typed client waits for one object or list.
func asksForObject(request *http.Request) bool {
	isTyped := strings.Contains(request.Header.Get("Accept"), "protobuf")
	isAPI := strings.Contains(request.URL.Path, "/api/") || strings.Contains(request.URL.Path, "/apis/")
	return isTyped && isAPI && !request.URL.Query().Has("watch") && !strings.Contains(request.URL.Path, "/proxy")
}
