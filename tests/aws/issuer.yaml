AWSTemplateFormatVersion: "2010-09-09"
Description: podcred test. A public bucket for two issuers' discovery documents and public keys.

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        IgnorePublicAcls: true
        BlockPublicPolicy: false
        RestrictPublicBuckets: false

  PublicRead:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: {Ref: Bucket}
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: "*"
            Action: s3:GetObject
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}

Outputs:
  Bucket:
    Value: {Ref: Bucket}
  Host:
    Value: {Fn::GetAtt: [Bucket, RegionalDomainName]}
