package server

import (
	"fmt"
	"maps"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/munnerz/goautoneg"
	"k8s.io/apimachinery/pkg/util/version"
)

// pageWarning is the second line of Kubernetes' z-pages, /statusz and /flagz.
const pageWarning = "Warning: This endpoint is not meant to be machine parseable, " +
	"has no formatting compatibility guarantees and is for debugging purposes only."

func (s *Server) addPages() {
	if s.opts.Version != "" {
		s.replaceable.Handle("/statusz", page("statusz", s.statusLines))
	}
	if s.opts.Flags != nil {
		s.replaceable.Handle("/flagz", page("flags", s.flagLines))
	}
}

// page serves lines of text under the kubelet's heading.
func page(title string, lines func() []string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if accept := r.Header.Get("Accept"); accept != "" && goautoneg.Negotiate(accept, []string{"text/plain"}) == "" {
			http.Error(w, "media type not acceptable, must be: text/plain", http.StatusNotAcceptable)
			return
		}
		writeText(w, fmt.Sprintf("\nkubelet %s\n%s\n\n%s\n", title, pageWarning, strings.Join(lines(), "\n")))
	}
}

func (s *Server) statusLines() []string {
	up := time.Since(processStart)
	lines := []string{
		"Started: " + processStart.Format(time.UnixDate),
		fmt.Sprintf("Up: %d hr %02d min %02d sec", up/time.Hour, up/time.Minute%60, up/time.Second%60),
		"Go version: " + runtime.Version(),
		"Binary version: " + strings.TrimPrefix(s.opts.Version, "v"),
	}
	if parsed, err := version.ParseGeneric(s.opts.Version); err == nil {
		lines = append(lines, fmt.Sprintf("Emulation version: %d.%d", parsed.Major(), parsed.Minor()))
	}
	return lines
}

func (s *Server) flagLines() (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(s.opts.Flags)) {
		value := s.opts.Flags[name]
		if strings.ContainsFunc(value, unicode.IsControl) {
			value = strconv.Quote(value)
		}
		lines = append(lines, name+"="+value)
	}
	return lines
}
