package explain

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"

	"github.com/nodekit/nodekit"
)

// Format is the form of an answer.
type Format string

// The formats. The empty one means text.
const (
	Text Format = "text"
	JSON Format = "json"
)

// ServeHTTP answers the questions that the package guide lists.
func (e *Explainer) ServeHTTP(w http.ResponseWriter, r *http.Request) { e.mux.ServeHTTP(w, r) }

func (e *Explainer) addRoutes() {
	e.mux = http.NewServeMux()
	e.mux.HandleFunc("GET /explain", e.serveNode)
	e.mux.HandleFunc("GET /explain/{$}", e.serveNode)
	e.mux.HandleFunc("GET /explain/{namespace}/{pod}", func(w http.ResponseWriter, r *http.Request) {
		e.servePods(w, r, r.PathValue("namespace"), r.PathValue("pod"))
	})
	e.mux.HandleFunc("GET /explain/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "Ask for /explain, or /explain/<namespace>/<pod>.", http.StatusNotFound)
	})
}

func (e *Explainer) serveNode(w http.ResponseWriter, r *http.Request) {
	if name := r.URL.Query().Get("pod"); name != "" {
		e.servePods(w, r, "", name)
		return
	}
	answer(w, r, e.reportNode(), nodeText)
}

// servePods takes an empty namespace for any.
func (e *Explainer) servePods(w http.ResponseWriter, r *http.Request, namespace, name string) {
	found := e.reportPods(func(pod nodekit.PodRef) bool {
		if namespace != "" {
			return pod.Namespace == namespace && pod.Name == name
		}
		return pod.Name == name || pod.Name == name+"-"+e.nodeName
	})
	if len(found.Pods) == 0 {
		http.Error(w, printable(fmt.Sprintf("Node %s has no pod %q.", e.nodeName, path.Join(namespace, name))), http.StatusNotFound)
		return
	}
	answer(w, r, found, podsText)
}

func answer(w http.ResponseWriter, r *http.Request, found report, text func(report) string) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch format := Format(r.URL.Query().Get("format")); format {
	case "", Text:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, text(found))
	case JSON:
		w.Header().Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(found)
	default:
		http.Error(w, printable(fmt.Sprintf("The format is %q, but must be text or json.", format)), http.StatusBadRequest)
	}
}
