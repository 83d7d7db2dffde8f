package config

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"k8s.io/kubelet/config/v1beta1"
)

// addHeaders parses --manifest-url-header, such as a:one,b:two,a:three. An item without
// a colon gets an empty name, for validation to refuse: pflag would quote it in an error.
func addHeaders(headers *map[string][]string, text string) {
	if *headers == nil {
		*headers = map[string][]string{}
	}
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		name, value, found := strings.Cut(item, ":")
		if !found {
			name = ""
		}
		name = strings.TrimSpace(name)
		(*headers)[name] = append((*headers)[name], strings.TrimSpace(value))
	}
}

// validateStaticPodURL quotes neither the URL nor a header's value, which may be secret.
func validateStaticPodURL(k *v1beta1.KubeletConfiguration, r *report) {
	if k.StaticPodURL == "" {
		return
	}
	if !isHTTPURL(k.StaticPodURL) {
		r.errorf("staticPodURL", "must be an http:// or https:// URL with a host")
	}
	for _, name := range slices.Sorted(maps.Keys(k.StaticPodURLHeader)) {
		if !httpguts.ValidHeaderFieldName(name) {
			// It may be a piece of a value.
			r.errorf("staticPodURLHeader", "a header's name is missing or invalid")
			continue
		}
		if !httpguts.ValidHeaderFieldValue(strings.Join(k.StaticPodURLHeader[name], ",")) {
			r.errorf("staticPodURLHeader", "the value of %s has a line break or another control character", name)
		}
	}
}

func isHTTPURL(raw string) bool {
	u, err := url.Parse(raw)
	if err != nil || u.Host == "" {
		return false
	}
	return u.Scheme == "http" || u.Scheme == "https"
}
