package server

import (
	"net/http"
	"runtime"
	"runtime/pprof"
	"strconv"
	"time"
)

// serveProfile answers "go tool pprof". Importing net/http/pprof would publish
// profiles on the default mux of every program that uses this package.
func serveProfile(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("name")
	if profile := pprof.Lookup(name); profile != nil {
		if gc, _ := strconv.Atoi(r.FormValue("gc")); gc > 0 {
			runtime.GC()
		}
		debug, _ := strconv.Atoi(r.FormValue("debug"))
		_ = profile.WriteTo(w, debug)
		return
	}
	if name != "profile" {
		http.NotFound(w, r)
		return
	}
	seconds, err := strconv.ParseUint(r.FormValue("seconds"), 10, 16)
	if err != nil {
		seconds = 30
	}
	if err := pprof.StartCPUProfile(w); err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	defer pprof.StopCPUProfile()
	select {
	case <-time.After(time.Duration(seconds) * time.Second):
	case <-r.Context().Done():
	}
}
