package server

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// serveNodeLogs serves the files of the log directory, and the node log query.
func (s *Server) serveNodeLogs(w http.ResponseWriter, r *http.Request) {
	// A browser must not run a log that looks like a page.
	w.Header().Set("Content-Security-Policy", "sandbox")
	dir, path := logDir(s.opts.NodeLogDir), r.PathValue("path")
	if s.opts.NoLogQuery || !ptr.Deref(s.opts.Config.EnableSystemLogQuery, false) {
		dir.serveFile(w, r, path)
		return
	}
	query, err := parseLogQuery(r.URL.Query())
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if query.isEmpty() {
		dir.serveFile(w, r, path)
		return
	}
	if path != "" {
		http.Error(w, "path not allowed in query mode", http.StatusNotAcceptable)
		return
	}
	if err := query.validate(); err != nil {
		http.Error(w, err.Error(), http.StatusNotAcceptable)
		return
	}
	if len(query.files) > 0 {
		dir.serveQueriedFile(w, r, query.files[0])
	} else {
		dir.serveServices(w, r, query)
	}
}

// serveFile answers with a file, or a range of it, or with the listing of a directory.
func (d logDir) serveFile(w http.ResponseWriter, r *http.Request, name string) {
	r = r.Clone(r.Context())
	r.URL.Path = name
	http.FileServer(d).ServeHTTP(w, r)
}

// serveQueriedFile takes a file that is missing for a mistake in the query.
func (d logDir) serveQueriedFile(w http.ResponseWriter, r *http.Request, name string) {
	file, err := d.Open(name)
	if err != nil {
		http.Error(w, field.Invalid(field.NewPath("query"), []string{name}, err.Error()).Error(), http.StatusNotAcceptable)
		return
	}
	file.Close()
	d.serveFile(w, r, name)
}

// serveServices streams the logs of services, for at most logQueryTimeout.
func (d logDir) serveServices(w http.ResponseWriter, r *http.Request, query logQuery) {
	deadline := time.Now().Add(logQueryTimeout)
	ctx, cancel := context.WithDeadline(r.Context(), deadline)
	defer cancel()
	_ = http.NewResponseController(w).SetWriteDeadline(deadline) // Every connection of net/http's has one.

	w.Header().Set("Content-Type", "text/plain;charset=UTF-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	body, finish := compress(w, r)
	if err := errors.Join(d.copyServices(ctx, body, query), ctx.Err()); err != nil {
		logr.FromContextOrDiscard(ctx).V(1).Info("A node log query broke off", "services", query.services, "err", err)
		panic(http.ErrAbortHandler) // or the client would take what it has for the whole
	}
	finish()
}

// compress returns where to write a response's body, which is complete after finish.
func compress(w http.ResponseWriter, r *http.Request) (body io.Writer, finish func()) {
	if r.Header.Get("Accept-Encoding") != "gzip" {
		return w, func() {}
	}
	w.Header().Set("Content-Encoding", "gzip")
	compressor, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
	return compressor, func() { compressor.Close() }
}

// copyServices takes each service's log from the journal if it is there, or else from a file.
func (d logDir) copyServices(ctx context.Context, w io.Writer, query logQuery) error {
	journaled := journaledServices(ctx, query.services)
	var inJournal, inFiles []string
	for _, service := range query.services {
		if journaled.Has(service) {
			inJournal = append(inJournal, service)
		} else {
			inFiles = append(inFiles, service)
		}
	}
	if len(inJournal) > 0 {
		if err := copyJournal(ctx, w, inJournal, query.filter); err != nil {
			return err
		}
	}
	if len(inFiles) > 0 && query.filter.isSet() {
		_, err := fmt.Fprintf(w, "\noptions present and query resolved to log files for %v\ntry without specifying options\n", inFiles)
		return err
	}
	for _, service := range inFiles {
		if err := d.copyServiceFile(w, service); err != nil {
			return err
		}
	}
	return nil
}

// copyServiceFile writes the first file that is named after the service, or why it can't.
func (d logDir) copyServiceFile(w io.Writer, service string) error {
	for _, name := range []string{service, service + ".log", service + "/" + service + ".log"} {
		file, size, err := d.openRegular(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			_, err = fmt.Fprintf(w, "\nerror getting log for %s: %v\n", service, err)
			return err
		}
		defer file.Close()
		_, err = io.Copy(w, io.LimitReader(file, size)) // It may grow faster than it is sent.
		return err
	}
	_, err := fmt.Fprintf(w, "\nlog not found for %s\n", service)
	return err
}

// openRegular takes a directory for a file that does not exist.
func (d logDir) openRegular(name string) (file io.ReadCloser, size int64, err error) {
	opened, err := d.Open(name)
	if err != nil {
		return nil, 0, err
	}
	info, err := opened.Stat()
	if err != nil || info.IsDir() {
		opened.Close()
		return nil, 0, fs.ErrNotExist
	}
	return opened, info.Size(), nil
}
