package certs

import "encoding/pem"

const certificateBlock = "CERTIFICATE"

// decodeCertificates drops the headers of the blocks, and any text between them.
func decodeCertificates(text string) (certificates []string) {
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == certificateBlock {
			certificates = append(certificates, string(block.Bytes))
		}
	}
	return certificates
}

func encodeCertificates(certificates []string) (text []byte) {
	for _, der := range certificates {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: certificateBlock, Bytes: []byte(der)})...)
	}
	return text
}
