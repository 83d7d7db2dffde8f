package server_test

import (
	"net/http"
	"testing"
)

func TestRequestsAreCountedUnderFewLabels(t *testing.T) {
	r := newRig(t).start()
	r.expect("", "GET /pods", http.StatusUnauthorized, "")
	r.expect("", "BREW /coffee", http.StatusUnauthorized, "")
	r.expect("", "BOIL /metrics/%ff", http.StatusUnauthorized, "")
	r.expect("", "POST /exec/a/b/c", http.StatusUnauthorized, "")
	for _, series := range []string{
		`kubelet_http_requests_total{long_running="false",method="GET",path="pods",server_type="readwrite"} 1`,
		`kubelet_http_requests_total{long_running="false",method="other",path="other",server_type="readwrite"} 2`,
		`kubelet_http_requests_total{long_running="true",method="POST",path="exec",server_type="readwrite"} 1`,
	} {
		r.expect(admin, "GET /metrics", http.StatusOK, "\n"+series+"\n")
	}
}
