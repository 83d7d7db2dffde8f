package redact

import "net/url"

// Mark stands in for what is hidden.
const Mark = "redacted"

// URL hides the parts of a URL that may be credentials.
func URL(raw string) string {
	u, err := url.Parse(raw)
	if err != nil || u.Opaque != "" {
		return Mark
	}
	if u.User != nil {
		u.User = url.User(Mark)
	}
	if u.RawQuery != "" {
		u.RawQuery = Mark
	}
	u.Fragment = ""
	return u.String()
}

// Header returns the names of HTTP headers, with their values hidden.
func Header(header map[string][]string) map[string][]string {
	hidden := map[string][]string{}
	for name := range header {
		hidden[name] = []string{Mark}
	}
	return hidden
}
